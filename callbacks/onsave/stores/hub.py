"""Revisions as branches of a model repo on the Hugging Face Hub."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from onsave.base.files import UnreadableFile
from onsave.stores.hub_faults import sorted_faults
from onsave.stores.manifest import MANIFEST, Digest, Manifest
from onsave.stores.store import Address, Head, StoreRefused, Upload

_HUBS_OWN = ".gitattributes"
_CARD = "README.md"
_LARGEST_IN_GIT = 10 * 2**20


class HubStore:
    shares_files = False

    def __init__(self, name: str, *, token: str | None = None, private: bool = True) -> None:
        self._name = name
        self._private = private
        self._api = HfApi(token=token, library_name="onsave")
        self._small_files: dict[str, Digest] = {}  # by git's id: the Hub knows a sha256 only for large files

    @cached_property
    def repo(self) -> str:
        """The repo's name with its owner."""
        with sorted_faults(self._name):
            return self._name if "/" in self._name else f"{self._api.whoami(cache=True)['name']}/{self._name}"

    def check_access(self) -> None:
        """Raise `StoreRefused` if the token cannot write to the repo, or create it."""
        with sorted_faults(self._name):
            me = self._api.whoami(cache=True)
            if _is_read_only(me.get("auth", {}).get("accessToken", {})):
                raise StoreRefused(f"the Hub token is read-only. Use one that may write to {self.repo}.")
            owners = [me["name"], *(org["name"] for org in me.get("orgs", []) if org.get("roleInOrg") != "read")]
            try:
                self._api.auth_check(self.repo, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
                if self.repo.partition("/")[0].lower() not in map(str.lower, owners):
                    raise StoreRefused(
                        f"{self.repo} does not exist, and the token cannot create it. "
                        f"Name one of these owners in hub_model_id: {', '.join(owners)}."
                    ) from None

    def branches(self) -> dict[str, str]:
        with sorted_faults(self._name), _unless_absent():
            return {branch.name: branch.target_commit for branch in self._api.list_repo_refs(self.repo).branches}
        return {}

    def head(self, branch: str) -> Head | None:
        with sorted_faults(self._name), _unless_absent():
            info = self._api.model_info(self.repo, revision=branch)
            commit = str(info.sha)
            names = frozenset(file.rfilename for file in info.siblings or []) - {_HUBS_OWN}
            manifest = None
            if MANIFEST in names:
                with suppress(UnreadableFile):
                    manifest = Manifest.parse(self._read(commit, MANIFEST), MANIFEST)
            return Head(commit, names, manifest, blank=not names or (not manifest and commit == self._first_commit))
        return None

    def digests(self, branch: str, commit: str) -> dict[str, Digest]:
        with sorted_faults(self._name):
            tree = self._api.list_repo_tree(self.repo, recursive=True, revision=commit)
            files = [file for file in tree if isinstance(file, RepoFile) and file.path != _HUBS_OWN]
            return {file.path: self._digest(commit, file) for file in files}

    def commit(self, branch: str, upload: Upload, parent: Head | None) -> str:
        with sorted_faults(self._name), ExitStack() as open_files:
            parent = parent or self._create_branch(branch)
            additions = [self._addition(name, upload, open_files) for name in upload.files]
            self._api.preupload_lfs_files(self.repo, additions, revision=branch, free_memory=False)
            # The client hashed the files as it sent them, which spares a pass over the weights.
            sent = {add.path_in_repo: Digest(add.upload_info.size, add.upload_info.sha256.hex()) for add in additions}
            manifest = upload.seal(sent)
            self._remember(manifest.encode())
            stale = [CommitOperationDelete(name) for name in sorted(parent.names - {*sent, MANIFEST})]
            return self._api.create_commit(
                self.repo,
                [*stale, *additions, CommitOperationAdd(MANIFEST, manifest.encode())],
                commit_message=f"Step {manifest.step}",
                revision=branch,
                parent_commit=parent.commit,
            ).oid

    def address(self, branch: str, commit: str) -> Address:
        return Address(repo=self.repo, url=f"{self._api.endpoint}/{self.repo}/tree/{commit}")

    def point(self, branch: str, source: str, commit: str) -> None:
        self.delete(branch)  # the Hub cannot move a branch
        with sorted_faults(self._name):
            self._api.create_branch(self.repo, branch=branch, revision=commit)

    def delete(self, branch: str) -> None:
        with sorted_faults(self._name), _unless_absent():
            self._api.delete_branch(self.repo, branch=branch)

    def edit_card(self, edit: Callable[[str], str]) -> None:
        if (main := self.head("main")) is None:
            return
        with sorted_faults(self._name):
            card = self._read(main.commit, _CARD).decode() if _CARD in main.names else ""
            change = CommitOperationAdd(_CARD, edit(card).encode())
            self._api.create_commit(self.repo, [change], commit_message="Update the scores", parent_commit=main.commit)

    def download(self, commit: str, name: str, folder: Path) -> None:
        with sorted_faults(self._name):
            self._api.hf_hub_download(self.repo, name, revision=commit, local_dir=folder)

    def forget_history(self, branch: str) -> None:
        """Keep only the head of a branch, so that the Hub can free what earlier commits held."""
        with sorted_faults(self._name):
            self._api.super_squash_history(self.repo, branch=branch)

    @cached_property
    def _first_commit(self) -> str:
        return self._api.list_repo_commits(self.repo)[-1].commit_id

    def _create_branch(self, branch: str) -> Head:
        if "_first_commit" not in vars(self):
            self._api.create_repo(self.repo, private=self._private, exist_ok=True)
        # Not from main: until its commit lands, the branch would show main's weights under this step's name.
        self._api.create_branch(self.repo, branch=branch, revision=self._first_commit, exist_ok=True)
        commit = self._first_commit
        if self._first_names:  # main's history was squashed, so even its first commit holds a model
            emptying = [CommitOperationDelete(name) for name in sorted(self._first_names)]
            commit = self._api.create_commit(
                self.repo, emptying, commit_message="Start empty", revision=branch, parent_commit=commit
            ).oid
        return Head(commit, frozenset(), None)

    @cached_property
    def _first_names(self) -> frozenset[str]:
        return frozenset(self._api.list_repo_files(self.repo, revision=self._first_commit)) - {_HUBS_OWN}

    def _addition(self, name: str, upload: Upload, open_files: ExitStack) -> CommitOperationAdd:
        path = upload.files[name]
        addition = CommitOperationAdd(name, path)
        if addition.upload_info.size <= _LARGEST_IN_GIT:
            addition.upload_info.sha256 = bytes.fromhex(self._remember(path.read_bytes()).sha256)
        elif name in upload.sha256:
            addition.upload_info.sha256 = bytes.fromhex(upload.sha256[name])
        addition.path_or_fileobj = open_files.enter_context(_WatchedFile(path, upload.on_progress))
        return addition

    def _digest(self, commit: str, file: RepoFile) -> Digest:
        if file.lfs:
            return Digest(file.lfs.size, file.lfs.sha256)
        return self._small_files.get(file.blob_id) or self._remember(self._read(commit, file.path))

    def _remember(self, content: bytes) -> Digest:
        git_id = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
        return self._small_files.setdefault(git_id, Digest.of(content))

    def _read(self, commit: str, name: str) -> bytes:
        url = hf_hub_url(self.repo, name, revision=commit, endpoint=self._api.endpoint)
        response = get_session().get(url, headers=build_hf_headers(token=self._api.token))
        hf_raise_for_status(response)
        return response.content


class _WatchedFile(io.BufferedReader):
    """Tells a slow upload from a stalled one."""

    def __init__(self, path: Path, on_read: Callable[[], None]) -> None:
        super().__init__(io.FileIO(path))
        self._on_read = on_read

    def read(self, size: int | None = -1, /) -> bytes:
        self._on_read()
        return super().read(size)


def _is_read_only(token: dict[str, Any]) -> bool:
    if scopes := token.get("fineGrained"):
        granted = [name for scope in scopes.get("scoped", []) for name in scope.get("permissions", [])]
        return not any(name.startswith("repo") and name.endswith("write") for name in granted)
    return token.get("role") == "read"


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        if error.response.status_code != 404:  # the client gives a missing token the same class
            raise
