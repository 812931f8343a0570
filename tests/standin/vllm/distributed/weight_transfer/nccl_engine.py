"""NCCL needs GPUs, so the weights that TRL hands over travel by HTTP."""

from types import SimpleNamespace

import requests
from safetensors.torch import save

NCCLTrainerInitInfo = SimpleNamespace


class NCCLTrainerWeightTransferEngine(SimpleNamespace):
    model_update_group = None

    @classmethod
    def trainer_init(cls, info, client, source):
        return cls(rank=info.rank, url=client, source=source)

    def send_weights(self):
        weights = {name: weight.clone() for name, weight in self.source.iter_full()}
        if self.rank == 0:
            requests.post(f"{self.url}/update_weights", data=save(weights)).raise_for_status()
