"""Where an object store is, and who asks it.

Amazon's and Google's own libraries find the credentials, so that whatever works for their tools works here.
Each function gives obstore's settings for a bucket, and is asked again before each request, because
credentials expire.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import certifi

Account: TypeAlias = Callable[[], dict[str, Any]]

_GCS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# The token is never sent. Without one, obstore reads Google's credentials file, and knows only some kinds.
_GCS_ANONYMOUS = {"skip_signature": True, "bearer_token": "none"}


def _address(variable: str, scheme: str) -> str | None:
    address = os.environ.get(variable, "").rstrip("/")
    return (address if "://" in address else f"{scheme}://{address}") if address else None


def certificates(scheme: str) -> bytes:
    """Authorities to trust beside the system's, of which a small image has none: S3's private one, or certifi's."""
    private = os.environ.get("S3_CA_FILE") or os.environ.get("AWS_CA_BUNDLE")
    try:
        return Path(private if private and scheme == "s3" else certifi.where()).read_bytes()
    except FileNotFoundError as error:
        raise OSError(f"The certificate file {error.filename} does not exist.") from None


def s3(bucket: str) -> Account:
    import botocore.config
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session()
    credentials = session.get_credentials()
    config = botocore.config.Config(
        signature_version=None if credentials else botocore.UNSIGNED,
        retries={"total_max_attempts": 1},
        connect_timeout=5,
        read_timeout=30,
    )

    def client(region: str) -> Any:
        endpoint = _address("S3_ENDPOINT", "https")
        authority = os.environ.get("S3_CA_FILE")
        return session.create_client("s3", region, verify=authority, endpoint_url=endpoint, config=config)

    # obstore follows no redirect to another region, so the bucket is asked. Even a refusal names its region.
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    try:
        answer = client(region).head_bucket(Bucket=bucket)["ResponseMetadata"]
    except botocore.exceptions.ClientError as error:
        answer = error.response["ResponseMetadata"]
        if answer["HTTPStatusCode"] in (429, 500, 502, 503, 504):
            raise ConnectionError(str(error)) from error
    except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError) as error:
        raise ConnectionError(str(error)) from error
    region = answer["HTTPHeaders"].get("x-amz-bucket-region") or region
    place = {"region": region, "endpoint": client(region).meta.endpoint_url}

    def settings() -> dict[str, Any]:
        if credentials is None:
            return {**place, "skip_signature": True}
        now = credentials.get_frozen_credentials()
        token = {"session_token": now.token} if now.token else {}
        return {**place, "access_key_id": now.access_key, "secret_access_key": now.secret_key, **token}

    return settings


def gcs(bucket: str) -> Account:
    # Google's own libraries, too, send no credentials to an emulator.
    if emulator := _address("STORAGE_EMULATOR_HOST", "http"):
        return lambda: {"base_url": emulator, **_GCS_ANONYMOUS}

    import google.auth
    import google.auth.transport.requests

    place = {"base_url": _address("GOOGLE_BASE_URL", "https") or "https://storage.googleapis.com"}
    try:
        credentials, _ = google.auth.default(scopes=[_GCS_SCOPE])
    except google.auth.exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return lambda: {**place, **_GCS_ANONYMOUS}

    def settings() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(google.auth.transport.requests.Request())
        return {**place, "bearer_token": credentials.token}

    return settings
