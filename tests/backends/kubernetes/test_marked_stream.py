import pytest

from stoker.backends.kubernetes.pod_shell import MarkedStream

MARK = b"\x1eabcd"


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 100])
def test_output_and_code_are_the_same_however_the_stream_is_cut_up(size):
    output = b"a\x1eab\x1e" + MARK + b" is in my arguments\x1ea"
    sent = output + MARK + b"137a daemon's late words"
    stream = MarkedStream(MARK)
    pieces = [stream.take(sent[at : at + size]) for at in range(0, len(sent), size)]
    assert (b"".join(pieces), stream.code) == (output, 137)


def test_output_is_not_held_back():
    stream = MarkedStream(MARK)
    assert (stream.take(b"a\x1eline\n"), stream.code) == (b"a\x1eline\n", None)
