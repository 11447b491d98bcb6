"""Git repositories for the tests of commits."""

import os
import subprocess


class Repository:
    def __init__(self, folder):
        self.folder = folder
        self._time = 1_720_000_000
        folder.mkdir(exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        self._time += 60
        date = f"{self._time} +0000"
        env = {"PATH": os.environ["PATH"], "GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date}
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=env, text=True).strip()

    def commit(self, subject, **files):
        """A file's name has `_` in place of its last dot."""
        for name, text in files.items():
            (self.folder / ".".join(name.rsplit("_", 1))).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")
