"""Ed25519 signatures on bundles. The signature is of the manifest, which has the checksum of every other file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import RoadsceneError
from ..core.storage import write_atomic
from ..models.manifest import MANIFEST, ModelFolder

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

SIGNATURE = "model.sig"
_SIGNATURE_BYTES = 64
_MOST_KEY_BYTES = 1 << 16


def read_private_key(path: Path) -> "Ed25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with suppress(ValueError, TypeError):
        if isinstance(key := load_pem_private_key(_start_of(path, _MOST_KEY_BYTES), None), Ed25519PrivateKey):
            return key
    raise RoadsceneError(
        f"{path} is no Ed25519 private key without a password; make one with `openssl genpkey -algorithm ed25519`"
    )


def read_public_key(path: Path) -> "Ed25519PublicKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    with suppress(ValueError):
        if isinstance(key := load_pem_public_key(_start_of(path, _MOST_KEY_BYTES)), Ed25519PublicKey):
            return key
    raise RoadsceneError(f"{path} is no Ed25519 public key; make one with `openssl pkey -pubout -in PRIVATE_KEY`")


def sign(bundle: Path, key: "Ed25519PrivateKey") -> None:
    write_atomic(bundle / SIGNATURE, key.sign((bundle / MANIFEST).read_bytes()))


def signature_of(model: ModelFolder) -> bytes | None:
    path = model.path / SIGNATURE
    return _start_of(path, _SIGNATURE_BYTES + 1) if path.is_file() else None


def refuse_untrusted(model: ModelFolder, trusted_keys: Sequence[str]) -> None:
    """With no trusted keys, any model will do."""
    if not trusted_keys:
        return
    from cryptography.exceptions import InvalidSignature

    keys, name = [read_public_key(Path(path)) for path in trusted_keys], model.starter_name or model.path
    signature = signature_of(model)
    if signature is None or model.manifest.kind != "bundle":
        raise RoadsceneError(f"{name} is not signed, and this daemon has trusted keys; export it with --sign KEY")
    for key in keys:
        with suppress(InvalidSignature):
            return key.verify(signature, (model.path / MANIFEST).read_bytes())
    raise RoadsceneError(f"{name} has been changed since it was signed, or its key is not among the trusted keys")


def _start_of(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)
