"""The process that runs the chart library: it reads a request a line, and answers each in a line.

It is run as a script, and imports nothing of kvreplay's.
"""

import base64
import json
import resource
import signal
import sys

IMAGE, REFUSAL = b"kvreplay-image:", b"kvreplay-refusal:"
_LONGEST_S = 300  # for one chart


def _image(kind: str, specification: str) -> bytes:
    import vl_convert

    if kind == "svg":
        return vl_convert.vegalite_to_svg(specification, allowed_base_urls=[]).encode()
    return vl_convert.vegalite_to_png(specification, scale=2, allowed_base_urls=[])


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        signal.alarm(_LONGEST_S)
        try:
            mark, content = IMAGE, _image(*json.loads(line))
        except Exception as error:
            mark, content = REFUSAL, f"{type(error).__name__}: {error}".encode(errors="replace")
        signal.alarm(0)
        sys.stdout.buffer.write(b"\n" + mark + base64.b64encode(content) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
