"""Fetches a model from the Hugging Face hub. One that is already in the hub's cache is used without a request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from htserve.checkpoint.choosing import (
    CONVERTED_QUANTS,
    NEEDED_SETTINGS,
    SETTINGS,
    choose_model,
    choose_projectors,
    choose_sidecar,
    has_all_weights,
    list_files,
    matching,
    model_files,
    nameable_files,
    weight_files,
)
from htserve.checkpoint.files import Check
from htserve.checkpoint.naming import DRAFTER_FILES, part_names
from htserve.errors import UserError


def fetch(repository: str, quant: str, check: Check | None) -> Path:
    return _cached(repository, quant) or _downloaded(repository, quant, check)


def _cached(repository: str, quant: str) -> Path | None:
    """A restart must not wait on the network, nor fetch many gigabytes because the repository has changed."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").glob("snapshots/*/")
    for snapshot in sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True):
        names = list_files(snapshot)
        complete = [model for model in nameable_files(names, quant) if set(part_names(model)) <= set(names)]
        if len(matches := matching(complete, quant)) == 1:
            return snapshot / matches[0]
        if quant.upper() in CONVERTED_QUANTS and has_all_weights(names) and set(NEEDED_SETTINGS) <= set(names):
            from htserve.checkpoint.conversion import converted, lacks_settings

            if not lacks_settings(snapshot, name := _name_of(repository)):
                return converted(snapshot, name, quant)
    return None


def _downloaded(repository: str, quant: str, check: Check | None) -> Path:
    with _hub_errors(repository):
        info = huggingface_hub.model_info(repository, timeout=constants.DEFAULT_REQUEST_TIMEOUT)
    names = [file.rfilename for file in info.siblings or ()]

    def download(files: Sequence[str]) -> Path:
        """One by one, so that each has a progress bar, and the last to arrive proves that the others have."""
        with _hub_errors(repository):
            paths = [huggingface_hub.hf_hub_download(repository, file, revision=info.sha) for file in files]
        return Path(paths[-1])

    if model_files(names) or not weight_files(names):
        model = choose_model(repository, names, quant)
        parts, sidecars = part_names(model), choose_sidecar(names, model)
        projectors = choose_projectors(names, model)
        if check:
            from htserve.checkpoint.remote import RemoteCheckpoint

            with _hub_errors(repository):
                drafters = [name for start in DRAFTER_FILES for name in choose_sidecar(names, model, start)]
                remote = RemoteCheckpoint(repository, info.sha, parts, sidecars)
                chosen = remote.with_first_projector(remote.first_to_pass(check, drafters), check, projectors)
            sidecars = [file.as_posix() for file in chosen.files[len(parts) :]]
        return download([*sidecars, *reversed(parts)])

    from htserve.checkpoint.conversion import check_convertible, converted

    snapshot = download([name for name in SETTINGS if name in names] or ["config.json"]).parent
    check_convertible(snapshot, _name_of(repository), quant)
    download(weight_files(names))
    return converted(snapshot, _name_of(repository), quant)


def _name_of(repository: str) -> str:
    """Without its owner, since conversion knows some kinds of model by words in their names."""
    return repository.partition("/")[2]


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    try:
        yield
    except UserError as error:
        raise UserError(f"{repository} is not downloaded: {error}") from None
    except GatedRepoError as error:
        raise UserError(f"{repository} is gated. Accept its terms on the hub, then run: hf auth login") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise UserError(
            f"There is no file {repository}, and no such model on the hub. Check the name; if it is private, run: "
            "hf auth login"
        ) from error
    except Exception as error:  # the hub's client lets through those of its HTTP library, which changes by version
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UserError(
            f"Cannot download {repository}: {cause}. Check the name, the network and the disk, or name a local file."
        ) from error
