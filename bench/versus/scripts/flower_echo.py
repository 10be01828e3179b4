"""ADDRESS VALUES: a Flower client that hands back what it gets, without even decoding it."""

import sys
from typing import Any

import flwr
import numpy as np
from flwr import common

OK = common.Status(common.Code.OK, "")


class Echo(flwr.client.Client):  # type: ignore[misc]
    def get_parameters(self, _: object) -> Any:
        arrays = [np.ones(int(sys.argv[2]), np.float32)]
        return common.GetParametersRes(OK, common.ndarrays_to_parameters(arrays))

    def fit(self, instructions: Any) -> Any:
        return common.FitRes(OK, instructions.parameters, 1, {})


if __name__ == "__main__":
    flwr.client.start_client(server_address=sys.argv[1], client=Echo())
