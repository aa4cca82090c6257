"""Gives the Hub client's calls a timeout, and translates its errors into ours: retry, refused or failed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import get_session, set_client_factory
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError
from huggingface_hub.utils import disable_progress_bars, httpx, parse_ratelimit_headers

from onsave.base.errors import OnsaveError
from onsave.base.logging import redact
from onsave.stores.store import StoreRefused, StoreUnavailable

_QUOTA = re.compile(r"storage (limit|quota)|quota", re.IGNORECASE)
_XET_STATUS = re.compile(r"\((40[0-3]) [A-Z]")  # Xet reports every failure as a ConnectionError with this text
_TRANSIENT = (408, 409, 412, 425, 429)  # 412: another process moved the branch, so read its head again


def set_timeout_for_all_calls(timeout: float) -> None:
    """Only Xet transfers have timeouts of their own. This changes the whole process, so training never calls it."""
    from huggingface_hub.utils._http import default_client_factory

    def client_with_timeout() -> httpx.Client:
        client = default_client_factory()
        # In a hook, because some calls pass a timeout of their own, or None.
        client.event_hooks["request"].append(
            lambda request: request.extensions.update(timeout=httpx.Timeout(timeout).as_dict())
        )
        return client

    set_client_factory(client_with_timeout)
    disable_progress_bars()
    get_session()  # loads the certificates now, and not while the first checkpoint waits


@contextmanager
def translate_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except OnsaveError:
        raise
    except Exception as error:
        raise _translate(error, repo) from None


def _translate(error: BaseException, repo: str) -> OnsaveError:
    if isinstance(error, LocalTokenNotFoundError):
        return StoreRefused(f"there is no Hub token to write to {repo} with. Run `hf auth login`, or set HF_TOKEN.")
    if isinstance(error, HfHubHTTPError):
        return _by_status(error.response.status_code, error.server_message or "", repo, _retry_after(error.response))
    if isinstance(error, RuntimeError) and error.__cause__:
        # A failed transfer to the Hub's storage. Its signed URL may only have expired.
        return StoreUnavailable(str(_translate(error.__cause__, repo)))
    text = redact(str(error)).strip().partition("\n")[0][:300]
    if _QUOTA.search(text) and "Disk quota" not in text:
        return _by_status(403, text, repo)
    if status := _XET_STATUS.search(text):
        return _by_status(int(status[1]), text, repo)
    return StoreUnavailable(f"no answer from the Hub ({type(error).__name__}: {text})")


def _by_status(status: int, message: str, repo: str, wait: float = 0) -> OnsaveError:
    answer = f"{status} from the Hub" + (f": {redact(message).strip().rstrip('.')[:300]}" if message else "")
    if status >= 500 or status in _TRANSIENT:
        return StoreUnavailable(answer, wait)
    if status == 402 or _QUOTA.search(message):
        return StoreRefused(f"the storage quota for {repo} is used up ({answer}). Free some space or raise the quota.")
    if status in (401, 403):
        return StoreRefused(
            f"the Hub rejected the token for {repo} ({answer}). "
            "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."
        )
    return OnsaveError(answer)


def _retry_after(response: httpx.Response) -> float:
    if (after := response.headers.get("Retry-After", "")).isdigit():
        return float(after)
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and response.status_code == 429 else 0
