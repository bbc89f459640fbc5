"""Models and GPUs by name or by file."""

import os
import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from kvreplay.cost.catalogue.gpu import GPU_FILE_VERSION, Gpu
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.catalogue.model_file import MODEL_FILE_VERSION, ModelFile, model_of
from kvreplay.errors import DataError, UsageError, unknown_name
from kvreplay.files.fields import convert_fields, read_fields

DATA = Path(__file__).parent / "data"
_CONFIG_FILES = ("config.json", "params.json")  # the first that a checkpoint has is read


def gpu_names() -> list[str]:
    return sorted(path.stem for path in (DATA / "gpus").glob("*.toml"))


def model_names() -> list[str]:
    return sorted(path.stem for path in (DATA / "models").glob("*.toml"))


def is_listed(model: str) -> bool:
    return _listed("models", model) is not None


def load_model(name_or_path: str | os.PathLike[str]) -> Model:
    """A model of the catalogue or the hub, a model file, or a checkpoint's config or folder."""
    given = os.fspath(name_or_path)
    path = _listed("models", given) or Path(given).expanduser()
    name = Path(os.path.abspath(path)).parent.name if path.name in _CONFIG_FILES else path.stem
    if os.path.isdir(path):
        name, configs = Path(os.path.abspath(path)).name, [path / file for file in _CONFIG_FILES]
        path = next(filter(os.path.exists, configs), configs[0])
    elif not _is_file_name(given) and not os.path.exists(path):
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", given):
            raise unknown_name("model", given, model_names())
        name, path = given, _download_config(given)
    fields = read_fields(path, "model")
    if path.suffix != ".toml":
        from kvreplay.cost.catalogue.configs.read import is_config, read_config

        if is_config(fields):
            return read_config(fields, name or "model", path)
    file = convert_fields(fields, ModelFile, MODEL_FILE_VERSION, path, "model")
    try:
        return model_of(file, fields)
    except ValueError as error:
        raise DataError(f"{path}: not a valid model file: {error}") from None


def load_gpu(name_or_path: str | os.PathLike[str]) -> Gpu:
    """A GPU of the catalogue, or the one in a GPU file."""
    given = os.fspath(name_or_path)
    path = _listed("gpus", given) or Path(given).expanduser()
    if not _is_file_name(given) and not os.path.exists(path):
        raise unknown_name("GPU", given, gpu_names())
    return convert_fields(read_fields(path, "GPU"), Gpu, GPU_FILE_VERSION, path, "GPU")


def _download_config(repository: str) -> Path:
    from kvreplay.cost.catalogue.configs.quantization import MODELOPT_FILE

    nearest = get_close_matches(repository.split("/")[1].lower(), model_names(), n=1)
    hint = f" The catalogue has {nearest[0]!r}." if nearest else ""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UsageError(
            f"--model {repository}: there is no such file, and a hub name needs "
            f"`pip install huggingface_hub`.{hint}"
        ) from None
    errors = []
    for file in _CONFIG_FILES:
        try:
            path = Path(hf_hub_download(repository, file))
        except Exception as error:  # the hub's and its HTTP client's errors share no narrower base
            errors.append(error)
            continue
        with suppress(Exception):  # few repositories have it; it lands beside the config
            hf_hub_download(repository, MODELOPT_FILE)
        return path
    cause = str(errors[0]).strip().partition("\n")[0]
    raise DataError(
        f"--model {repository}: there is no such file, and the hub gave no config.json or "
        f"params.json ({cause}).{hint}"
    ) from errors[0]


def _listed(folder: str, name: str) -> Path | None:
    """The catalogue's file for a name, whatever its case, spaces, dashes and underscores."""
    wanted = _squeezed(name)
    return next((p for p in (DATA / folder).glob("*.toml") if _squeezed(p.stem) == wanted), None)


def _squeezed(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _is_file_name(given: str) -> bool:
    return given.lower().endswith((".toml", ".json")) or given.startswith(("/", ".", "~"))
