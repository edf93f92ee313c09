"""Whether a server is there at all. The libraries' own clients take minutes to give up on one."""

from urllib.parse import urlsplit

from svdstack.services.environment import unproxied

SECONDS_FOR_AN_ANSWER = 15.0


def why_unreachable(url: str) -> str | None:
    """None if anything answers: a refusal, a rate limit and a doubtful certificate all count."""
    import requests

    try:
        with unproxied(url):
            requests.get(url, timeout=SECONDS_FOR_AN_ANSWER, allow_redirects=False)
    except requests.exceptions.SSLError:
        return None
    except requests.Timeout:
        return f"no answer in {SECONDS_FOR_AN_ANSWER:g} seconds"
    except requests.ConnectionError:
        return "no connection"
    except requests.RequestException:  # A proxy that only the library's own client can use.
        return None
    return None


def mlflow_unreachable(uri: str) -> str | None:
    """Also None for a store that is not behind HTTP."""
    if not uri.startswith(("http://", "https://")):
        return None
    return why_unreachable(f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/get?experiment_id=0")


def without_secrets(url: str) -> str:
    """An address as it may be shown and recorded."""
    scheme, mark, rest = url.partition("?")[0].partition("://")
    return scheme + mark + (rest.rpartition("@")[2] if urlsplit(url).netloc else rest)
