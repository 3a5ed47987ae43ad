"""`stoker download`."""

from pathlib import Path

import click

from stoker.cli.options import JOB_ID, output_option
from stoker.cli.output import printable, report, report_json, say
from stoker.cli.session import call
from stoker.cli.wording import counted


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@output_option
def download(job_id: int, folder: Path | None, as_json: bool) -> None:
    """Copy a job's results and checkpoint, overwriting nothing.

    FOLDER is ./job-ID unless you give one.
    """
    into = (folder or Path(f"job-{job_id}")).absolute()
    files = call(lambda client: client.download(job_id, into))
    if as_json:
        report_json({"folder": str(into), "files": [str(file) for file in files]})
    elif files:
        report("\n".join(printable(str(file)) for file in files))
        say(f"Copied {counted(len(files), 'file')} to {into}.", "dim")
    else:
        say(f"Job {job_id} has no files to copy.")
