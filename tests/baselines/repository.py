"""A real git repository, out of reach of this machine's git settings."""

import os
import subprocess

ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_EDITOR": "true",
    **{f"GIT_{who}_NAME": "tests" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "tests@example.invalid" for who in ("AUTHOR", "COMMITTER")},
}


def isolate_git(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:  # as in a commit hook
        monkeypatch.delenv(name)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


class Git:
    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self("init", "--initial-branch=main", "--template=")
        (path / ".gitignore").write_text("results.json\n.pytest_cache\n")

    def __call__(self, *words, check=True):
        done = subprocess.run(["git", *words], cwd=self.path, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def commit(self, subject="Change"):
        self("add", "--all")
        self("commit", "--allow-empty", f"--message={subject}")

    def diverge(self, ours, theirs):
        """Commit what `theirs()` does on the branch "other", and what `ours()` does on main."""
        self.commit()
        for switch, change in ((["-C", "other"], theirs), (["main"], ours)):
            self("switch", *switch)
            change()
            self.commit()

    def conflicted(self):
        return self("diff", "--name-only", "-z", "--diff-filter=U").split("\0")[:-1]
