"""Disks that can really fill up: tmpfs mounts in a mount namespace of our own."""

import errno
import os
import pwd
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

_AS_ROOT = os.geteuid() == 0
_ROOMY = "size=4g,nr_inodes=1m"
"""A tmpfs takes only the memory that its files need."""
# It holds the namespace open and mounts what it is told to, until its input closes.
_HOLDER = 'while read -r options folder; do mount -t tmpfs -o "$options" tmpfs "$folder"; echo $?; done'


class Disks:
    def __enter__(self):
        rights = [] if _AS_ROOT else ["--map-current-user", "--keep-caps"]
        self._holder = subprocess.Popen(
            ["unshare", *rights, "--mount", "sh", "-c", _HOLDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def add(self, folder):
        folder.mkdir()
        self._mount(_ROOMY, folder)

    def enter(self, user=None):
        """What to put before a command that is to see the disks. The command keeps its process id."""
        options = [] if _AS_ROOT else ["--user", "--preserve-credentials"]
        if user:
            account = pwd.getpwnam(user)
            options += [f"--setuid={account.pw_uid}", f"--setgid={account.pw_gid}"]
        return ["nsenter", f"--target={self._holder.pid}", "--mount", *options]

    def from_outside(self, path):
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def shrink(self, folder):
        """So that filling it takes little time and memory. The margins are for what is being written."""
        self.from_outside(folder / "filler").mkdir()
        disk = os.statvfs(self.from_outside(folder))
        size, files = (disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree
        self._mount(f"remount,size={size + (32 << 20)},nr_inodes={files + 500}", folder)

    def fill(self, folder):
        with _until_refused(), self.from_outside(folder / "filler/bytes").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))

    def use_up_inodes(self, folder):
        """A full tmpfs still takes new folders, which other file systems refuse."""
        with _until_refused():
            while True:
                self.from_outside(folder / "filler" / secrets.token_hex(8)).touch()

    def clear(self, folder):
        shutil.rmtree(self.from_outside(folder / "filler"))
        self._mount(f"remount,{_ROOMY}", folder)

    def _mount(self, options, folder):
        print(options, folder, file=self._holder.stdin, flush=True)
        assert self._holder.stdout.readline() == "0\n", f"Could not mount a tmpfs on {folder}"


@contextmanager
def _until_refused():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
