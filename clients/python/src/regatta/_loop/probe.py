"""For a daemon that runs scripts: writes the device that this interpreter's PyTorch would train on
to descriptor 3. The arguments are the daemon's --device and --local-rank."""

import importlib.util
import os
import sys

from regatta.v1.status_pb2 import Device


def main(wanted: str, local_rank: str) -> None:
    device = Device(kind="cpu")
    if wanted != "auto" or importlib.util.find_spec("torch"):
        from regatta._loop.device import choose_device, describe_device

        try:
            device = describe_device(choose_device(wanted, int(local_rank)))
        except ValueError as error:
            sys.exit(f"error: {error}")
    os.write(3, device.SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])
