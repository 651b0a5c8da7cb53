"""A throwaway PostgreSQL cluster, reachable only through a Unix socket in its own folder."""

import glob
import os
import shutil
import subprocess
import tempfile
from typing import Self


class Cluster:
    def __init__(self) -> None:
        initdb = shutil.which("initdb") or max(
            glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None
        )
        if initdb is None:
            raise FileNotFoundError("PostgreSQL is not installed; install it, or pass --dsn")
        self.programs = os.path.dirname(os.path.realpath(initdb))
        self.user = "nobody" if os.geteuid() == 0 else None  # it will not run as root
        self.folder = tempfile.mkdtemp(prefix="adserver-")
        self.dsn = f"host={self.folder} user=ads dbname=postgres"

    def _run(self, program: str, *arguments: str) -> None:
        command = [f"{self.programs}/{program}", "-D", f"{self.folder}/data", *arguments]
        done = subprocess.run(
            command, user=self.user, cwd=self.folder, capture_output=True, text=True, timeout=60
        )
        if done.returncode:
            raise OSError(f"{program} failed: {done.stderr.strip()}")

    def start(self) -> None:
        options = f"-c listen_addresses= -k {self.folder}"
        self._run("pg_ctl", "start", "-l", f"{self.folder}/log", "-o", options)

    def stop(self) -> None:
        if os.path.exists(f"{self.folder}/data/postmaster.pid"):
            self._run("pg_ctl", "stop", "-m", "fast")

    def __enter__(self) -> Self:
        try:
            if self.user:
                shutil.chown(self.folder, self.user)
            self._run(
                "initdb", "-U", "ads", "-A", "trust", "-E", "utf8", "--no-locale", "--no-sync"
            )
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)
