"""Downloads files: python download.py URL...

With retries, a rate limit, a deadline for each file, a progress bar and a clean Ctrl-C.
"""

import argparse
import http.client
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import CancelledError
from pathlib import Path

import fastpool


def fetch(url: str, path: Path, silence: float, deadline: float) -> None:
    """Leaves the whole file, or none."""
    partial = path.with_name(f".{path.name}.part")
    try:
        # Nothing can stop a task inside a read, so that has a timeout, and it checks in between.
        with urllib.request.urlopen(url, timeout=silence) as response, partial.open("wb") as file:
            while block := response.read1(65536):
                fastpool.check_cancelled()
                if time.monotonic() > deadline:
                    raise TimeoutError("it was not whole by its deadline")
                file.write(block)
            if response.length:
                raise ConnectionError(f"the last {response.length} bytes never came")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def may_pass(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (408, 429) or error.code >= 500
    return isinstance(error, OSError | http.client.IncompleteRead)


def download(urls: dict[str, Path], options: argparse.Namespace, ended: dict[str, str]) -> None:
    """As each URL ends, puts it in ``ended`` with why it failed, or with an empty string."""

    def attempt(url: str, tries: int = 0, deadline: float | None = None) -> None:
        deadline = deadline or time.monotonic() + options.deadline
        try:
            fetch(url, urls[url], min(options.silence, options.deadline), deadline)
            ended[url] = ""
        except CancelledError:
            raise
        except Exception as error:
            fastpool.check_cancelled()
            pause = options.pause * 2**tries
            if may_pass(error) and tries < options.retries and time.monotonic() + pause < deadline:
                pool.submit_later(pause, attempt, url, tries + 1, deadline)  # holds no worker
            else:
                ended[url] = str(error) or type(error).__name__

    # On Ctrl-C, leaving `with` cancels the queue and the retries, and tells running tasks to stop.
    with fastpool.Pool(options.workers, max_rate=options.rate, cancel_on_error=True) as pool:
        for url in urls:
            pool.spawn(attempt, url)
        finished = False
        while not finished:
            finished = pool.join(0.1, timers=True)
            bar = "#" * (30 * len(ended) // len(urls))
            print(f"\r[{bar:<30}] {len(ended)}/{len(urls)}", end="", file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+", metavar="URL")
    parser.add_argument("--to", type=Path, default=".", help="a folder")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rate", type=float, default=10, help="requests a second, with retries")
    parser.add_argument("--retries", type=int, default=3)
    parser.add_argument("--pause", type=float, default=0.5, help="seconds before the first retry")
    parser.add_argument("--silence", type=float, default=2, help="seconds without a byte")
    parser.add_argument("--deadline", type=float, default=60, help="seconds for each file")
    options = parser.parse_args()
    for name in ["workers", "rate", "pause", "silence", "deadline"]:
        if not getattr(options, name) > 0:
            parser.error(f"--{name} must be greater than 0")
    urls = {}
    for url in options.urls:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https"):
            parser.error(f"{url!r} must begin with http:// or https://")
        urls[url] = options.to / (Path(parts.path).name.lstrip(".") or "index.html")
    if len(set(urls.values())) < len(urls):
        parser.error("two of the URLs end in the same file name")

    options.to.mkdir(parents=True, exist_ok=True)
    ended: dict[str, str] = {}
    try:
        download(urls, options, ended)
        status = int(any(ended.values()))
    except KeyboardInterrupt:
        status = 130
    print(file=sys.stderr)
    for url in urls:
        if reason := ended.get(url, "interrupted"):
            print(f"failed: {url}: {reason}")
    return status


if __name__ == "__main__":
    sys.exit(main())
