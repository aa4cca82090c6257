"""Revisions as branches of a model repo on the Hugging Face Hub."""

import hashlib
import io
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from onsave.base.files import UnreadableFile
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import PushRecord
from onsave.settings.run import Settings
from onsave.stores.hub_access import is_read_only, why_cannot_create
from onsave.stores.hub_errors import HubNotFound, set_timeout_for_all_calls, translate_hub_errors, xet_status
from onsave.stores.manifest import MANIFEST, Digest, Manifest
from onsave.stores.model_facts import describe_hub_model
from onsave.stores.store import Head, StoreRefused, StoreUnavailable, Upload

_GITATTRIBUTES = ".gitattributes"  # the Hub adds it to every repo
_CARD = "README.md"
_LARGEST_IN_GIT = 10 * 2**20
_MOST_404S = 8  # in a row; with the pauses between attempts, that is about a minute


class HubStore:
    is_remote = True
    keeps_files = False
    key = "hub_model_id"

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.location = self._name = str(settings.hub_model_id)
        self.description = f"the Hub repo {self._name}"
        self._private = settings.hub_private_repo
        self._timeout = settings.hub_timeout
        self._api = HfApi(token=settings.token, library_name="onsave")
        self._small_files: dict[str, Digest] = {}  # by git's id: the Hub knows a sha256 only for large files
        self._404s = 0

    @cached_property
    def repo(self) -> str:
        """The repo's name with its owner."""
        with translate_hub_errors(self._name):
            return self._name if "/" in self._name else f"{self._api.whoami(cache=True)['name']}/{self._name}"

    def set_timeouts(self) -> None:
        set_timeout_for_all_calls(self._timeout)

    def check_access(self) -> None:
        with translate_hub_errors(self._name):
            me = self._api.whoami(cache=True)
            if is_read_only(me):
                raise StoreRefused(f"the Hub token is read-only. Use one that may write to {self.repo}.")
            try:
                self._api.auth_check(self.repo, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
                if reason := why_cannot_create(me, self.repo.partition("/")[0]):
                    raise StoreRefused(
                        f"{self.repo} does not exist or is hidden from the token, which cannot create it: {reason}"
                    ) from None

    def branches(self) -> dict[str, str]:
        with translate_hub_errors(self._name), _ignore_not_found():
            return {branch.name: branch.target_commit for branch in self._api.list_repo_refs(self.repo).branches}
        return {}

    def head(self, branch: str) -> Head | None:
        with self._expecting_to_find(), _ignore_not_found():
            info = self._api.model_info(self.repo, revision=branch)
            commit = str(info.sha)
            names = frozenset(file.rfilename for file in info.siblings or []) - {_GITATTRIBUTES}
            manifest = None
            if MANIFEST in names:
                with suppress(UnreadableFile):
                    manifest = Manifest.parse(self._read(commit, MANIFEST), MANIFEST)
            return Head(commit, names, manifest, blank=not names or (not manifest and commit == self._first_commit))
        return None

    def digests(self, branch: str, commit: str) -> dict[str, Digest]:
        with self._expecting_to_find():
            tree = self._api.list_repo_tree(self.repo, recursive=True, revision=commit)
            files = [file for file in tree if isinstance(file, RepoFile) and file.path != _GITATTRIBUTES]
            digests = {file.path: self._digest(commit, file) for file in files}
        self._404s = 0  # every upload ends with this check
        return digests

    def model_facts(self, branch: str, commit: str) -> dict[str, Any]:
        with self._expecting_to_find():
            return describe_hub_model(self.repo, commit)

    def download(self, branch: str, commit: str, names: Iterable[str], folder: Path) -> None:
        with translate_hub_errors(self._name):
            for name in names:
                self._api.hf_hub_download(self.repo, name, revision=commit, local_dir=folder)
        shutil.rmtree(folder / ".cache", ignore_errors=True)  # the client's own record of what it downloaded

    def commit(self, branch: str, upload: Upload, parent: Head | None) -> str:
        with self._expecting_to_find(), ExitStack() as open_files:
            parent = parent or self._create_branch(branch)
            additions = [self._addition(name, upload, open_files) for name in upload.files]
            self._send_large_files(branch, additions)
            # The client hashed the files as it sent them, which saves a pass over the weights.
            sent = {add.path_in_repo: Digest(add.upload_info.size, add.upload_info.sha256.hex()) for add in additions}
            manifest = upload.make_manifest(sent)
            self._cache_digest(manifest.encode())
            stale = [CommitOperationDelete(name) for name in sorted(parent.names - {*sent, MANIFEST})]
            return self._api.create_commit(
                self.repo,
                [*stale, *additions, CommitOperationAdd(MANIFEST, manifest.encode())],
                commit_message=f"Step {manifest.step}",
                revision=branch,
                parent_commit=parent.commit,
            ).oid

    def point(self, branch: str, source: str, commit: str) -> None:
        self.delete(branch)  # the Hub cannot move a branch
        with translate_hub_errors(self._name):
            self._api.create_branch(self.repo, branch=branch, revision=commit)

    def delete(self, branch: str) -> None:
        with translate_hub_errors(self._name), _ignore_not_found():
            self._api.delete_branch(self.repo, branch=branch)

    def edit_card(self, edit: Callable[[str], str]) -> None:
        if (main := self.head("main")) is None:
            return
        with translate_hub_errors(self._name):
            card = self._read(main.commit, _CARD).decode() if _CARD in main.names else ""
            change = CommitOperationAdd(_CARD, edit(card).encode())
            self._api.create_commit(self.repo, [change], commit_message="Update the scores", parent_commit=main.commit)

    def forget_history(self, branch: str) -> None:
        with translate_hub_errors(self._name):
            self._api.super_squash_history(self.repo, branch=branch)

    def record_of(self, branch: str, commit: str) -> PushRecord:
        url = f"{self._api.endpoint}/{self.repo}/tree/{commit}"
        return PushRecord(state="published", repo=self.repo, revision=branch, commit=commit, url=url)

    def holds(self, push: PushRecord) -> bool:
        return push.repo is not None and self._name in (push.repo, push.repo.partition("/")[2])  # the owner is optional

    def pretrained_name(self, push: PushRecord) -> tuple[str, str]:
        return str(push.repo), str(push.commit)

    @contextmanager
    def _expecting_to_find(self) -> Iterator[None]:
        """Translate errors about what may just have been made. A 404 is then temporary, unless it keeps coming."""
        try:
            with translate_hub_errors(self._name):
                yield
        except HubNotFound as error:
            for cached in ("_first_commit", "_first_names"):  # the repo may have been deleted, or main squashed
                vars(self).pop(cached, None)
            self._404s += 1
            if self._404s < _MOST_404S:
                raise StoreUnavailable(str(error)) from None
            self._404s = 0  # the next checkpoint gets as many tries
            raise StoreRefused(
                f"the Hub still cannot find {self._name} or its new branch ({error}). "
                "Check hub_model_id, and that the token may read and write that repo."
            ) from None

    def _send_large_files(self, branch: str, additions: list[CommitOperationAdd]) -> None:
        try:
            self._api.preupload_lfs_files(self.repo, additions, revision=branch, free_memory=False)
        except Exception as error:
            if xet_status(error):
                # Xet drops the Hub's message and headers. Repeat its first request, which raises if that was refused.
                self._get(f"{self._api.endpoint}/api/models/{self.repo}/xet-write-token/{quote(branch, safe='')}")
            raise

    @cached_property
    def _first_commit(self) -> str:
        return self._api.list_repo_commits(self.repo)[-1].commit_id

    def _create_branch(self, branch: str) -> Head:
        if "_first_commit" not in vars(self):
            self._api.create_repo(self.repo, private=self._private, exist_ok=True)
        # Not from main: until the commit is made, the branch would show main's weights under this step's name.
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
        return frozenset(self._api.list_repo_files(self.repo, revision=self._first_commit)) - {_GITATTRIBUTES}

    def _addition(self, name: str, upload: Upload, open_files: ExitStack) -> CommitOperationAdd:
        path = upload.files[name]
        addition = CommitOperationAdd(name, path)
        if addition.upload_info.size <= _LARGEST_IN_GIT:
            addition.upload_info.sha256 = bytes.fromhex(self._cache_digest(path.read_bytes()).sha256)
        elif name in upload.sha256:
            addition.upload_info.sha256 = bytes.fromhex(upload.sha256[name])
        addition.path_or_fileobj = open_files.enter_context(_ProgressFile(path, upload.on_progress))
        return addition

    def _digest(self, commit: str, file: RepoFile) -> Digest:
        if file.lfs:
            return Digest(file.lfs.size, file.lfs.sha256)
        return self._small_files.get(file.blob_id) or self._cache_digest(self._read(commit, file.path))

    def _cache_digest(self, content: bytes) -> Digest:
        git_id = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
        return self._small_files.setdefault(git_id, Digest.of(content))

    def _read(self, commit: str, name: str) -> bytes:
        return self._get(hf_hub_url(self.repo, name, revision=commit, endpoint=self._api.endpoint))

    def _get(self, url: str) -> bytes:
        response = get_session().get(url, headers=build_hf_headers(token=self._api.token))
        hf_raise_for_status(response)
        return response.content


class _ProgressFile(io.BufferedReader):
    """Reports each read, so that a slow upload is not taken for a stalled one."""

    def __init__(self, path: Path, on_read: Callable[[], None]) -> None:
        super().__init__(io.FileIO(path))
        self._on_read = on_read

    def read(self, size: int | None = -1, /) -> bytes:
        self._on_read()
        return super().read(size)


@contextmanager
def _ignore_not_found() -> Iterator[None]:
    try:
        yield
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        if error.response.status_code != 404:  # the client raises the same class for a missing token
            raise
