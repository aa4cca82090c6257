"""The loopback Hub's model of a repository: commits, branches and file contents."""

import hashlib
import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class File:
    sha256: str
    size: int
    git_oid: str
    lfs: bool = False

    @classmethod
    def of(cls, content):
        git_oid = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        return cls(hashlib.sha256(content).hexdigest(), len(content), git_oid)

    def describe(self, path):
        lfs = {"lfs": {"oid": self.sha256, "size": self.size, "pointerSize": 130}} if self.lfs else {}
        return {"type": "file", "path": path, "size": self.size, "oid": self.git_oid, **lfs}


@dataclass(frozen=True)
class Commit:
    sha: str
    parent: "Commit | None"
    title: str
    files: dict


class Repo:
    def __init__(self, private, created_by_user=False):
        self.private = private
        self.created_by_user = created_by_user
        self.commits = {}
        self.branches = {}
        self.commit("main", "initial commit", {})

    def find(self, revision):
        return self.branches.get(revision) or self.commits.get(revision)

    def commit(self, branch, title, files):
        commit = Commit(secrets.token_hex(20), self.branches.get(branch), title, files)
        self.commits[commit.sha] = self.branches[branch] = commit
        return commit

    def history(self, revision):
        commits, commit = [], self.find(revision)
        while commit:
            commits.append(commit)
            commit = commit.parent
        return commits
