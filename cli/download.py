"""`stoker download`."""

from pathlib import Path

import click

from stoker.cli.options import JOB_ID, output_option
from stoker.cli.output import printable, report, report_json, say
from stoker.cli.session import call
from stoker.cli.wording import counted
from stoker.host.user import absolute_path


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@output_option
def download(job_id: int, folder: Path | None, as_json: bool) -> None:
    """Copy a job's results and checkpoint, overwriting nothing.

    FOLDER is ./job-ID unless you give one.
    """
    into = absolute_path(folder or f"job-{job_id}")
    result = call(lambda client: client.download(job_id, into))
    files, same = result.files, len(result.files) - result.copied
    if as_json:
        report_json({"folder": str(into), "files": [str(file) for file in files]})
    elif files:
        report("\n".join(printable(str(file)) for file in files))
        rest = f"; {same:,} already there" if same else ""
        say(f"Copied {counted(result.copied, 'file')} to {into}{rest}.", "dim")
    else:
        say(f"Job {job_id} has no files to copy.")
