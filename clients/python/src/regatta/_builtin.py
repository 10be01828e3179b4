"""Whether the wheel's trainer, which runs the built-in models, has the PyTorch that it needs."""

import json
import sys
from importlib.metadata import Distribution, distributions
from pathlib import Path

_INSTALL = 'pip install "regatta-train[builtin]"'


def _installed(name: str, bundle: Path) -> Distribution | None:
    # The trainer looks beside its own package first.
    return next(iter(distributions(name=name, path=[str(bundle.parents[1]), *sys.path])), None)


def _refusal(cause: str, remedy: str = _INSTALL) -> dict[str, str]:
    return {"REGATTA_NO_BUILTIN": f"the built-in models need {cause}. Run: {remedy}"}


def trainer_variables(bundle: Path) -> dict[str, str]:
    """The environment variables that tell a worker where its trainer's libraries are, or why the
    trainer cannot run."""
    needs = json.loads((bundle / "trainer.json").read_text())
    wanted, cuda = f"PyTorch {needs['torch']}", needs["cuda"]
    torch = _installed("torch", bundle)
    if torch is None:
        return _refusal(f"{wanted}, and none is installed")
    if torch.version.partition("+")[0] != needs["torch"]:
        return _refusal(f"{wanted}, and {torch.version} is installed")
    folders = [torch.locate_file("torch/lib")]
    if cuda:
        name = f"nvidia-cuda-runtime-cu{cuda.partition('.')[0]}"
        # To pip, a build for the CPU or for another CUDA meets the extra's pin as well.
        if not any(line.startswith(f"{name}=={cuda}.") for line in torch.requires or ()):
            return _refusal(
                f"PyPI's {wanted}, for CUDA {cuda}, and another build of it is installed",
                f"pip uninstall torch && {_INSTALL}",
            )
        runtime = _installed(name, bundle)
        if runtime is None:
            return _refusal(f"{wanted} with its dependencies, and {name} is not installed")
        folders.append(runtime.locate_file("nvidia/cuda_runtime/lib"))
    # Not LD_LIBRARY_PATH, which would make a script with another PyTorch load these too.
    return {"REGATTA_TRAINER_LIBRARIES": ":".join(str(Path(str(f)).absolute()) for f in folders)}
