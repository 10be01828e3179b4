"""A TorchScript file, which travels to the coordinator and back as one tensor of bytes."""

import zipfile
from pathlib import Path

from regatta._safetensors import TensorFile, write_selection
from regatta.v1.tensor_pb2 import TENSOR_ROLE_PARAMETER, TensorInfo

MODULE = "module.pt"
_TENSOR = "torchscript/module"


def open_module(path: Path) -> TensorFile:
    """ValueError unless it looks like what torch.jit.save writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        names = []
    # Of the two kinds of zip archive that PyTorch writes, only a module's has this entry.
    if not any(name.endswith("/constants.pkl") for name in names):
        raise ValueError("write it with torch.jit.script(module).save(path), not torch.save.")
    size = path.stat().st_size
    info = TensorInfo(name=_TENSOR, dtype="U8", shape=[size], role=TENSOR_ROLE_PARAMETER)
    return TensorFile(path, [info], [0])


def take_module_out(download: TensorFile) -> TensorFile:
    """Writes MODULE beside the file, which keeps the other tensors."""
    path = download.path
    with path.with_name(MODULE).open("wb") as file:
        file.writelines(download.read([info.name for info in download.layout].index(_TENSOR)))
    whole = TensorFile(path.rename(path.with_suffix(".whole")), download.layout, download.starts)
    rest = write_selection(path, whole, lambda name: None if name == _TENSOR else name)
    whole.path.unlink()
    return rest
