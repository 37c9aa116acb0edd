"""Sending whole weights to a server's GPUs with vLLM's own transfer. Imports vLLM."""

from functools import cached_property

import torch
from vllm.distributed import weight_transfer as transfer
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_ip, get_open_port

from rlreason.policy.model import Policy
from rlreason.sampling.vllm.client import Client
from rlreason.sampling.vllm.common import Weights, checkpoint_weights


class NCCLSender(transfer.WeightSource):
    """Rank 0's link to all of the server's workers. To vLLM, it is a trainer of one process with whole weights."""

    def __init__(self, policy: Policy, client: Client) -> None:
        self._policy = policy
        self._client = client
        self._link: transfer.TrainerWeightTransferEngine | None = None

    def send(self, weights: Weights) -> None:
        client = self._client
        self._weights = weights
        try:
            if self._link is None:
                size = 1 + client.call("/get_world_size")["world_size"]
                self._link = transfer.WeightTransferTrainerFactory.trainer_init(
                    NCCLTrainerInitInfo(master_address=get_ip(), master_port=get_open_port(), world_size=size, rank=0),
                    client=transfer.HTTPVLLMWeightSyncClient(client.url, client.timeout),
                    source=self,
                )
            self._link.send_weights()
        except (OSError, RuntimeError) as error:
            fault = f"did not take the weights over NCCL ({' '.join(str(error).split())})"
            advice = "Restart it, on other GPUs than the trainer's. If HTTP_PROXY is set, add its host to NO_PROXY."
            raise client.failure(fault, advice) from error

    def close(self) -> None:
        if self._link:
            self._link.shutdown()
        self._link = None

    @cached_property
    def metadata(self) -> list[transfer.ParamMeta]:
        dtype = self._policy.compute_dtype
        outlines = checkpoint_weights(self._policy, lambda w: torch.empty(w.shape, dtype=dtype, device="meta"))
        return [transfer.ParamMeta(name, weight.dtype, tuple(weight.shape)) for name, weight in outlines]

    def iter_full(self) -> Weights:
        return self._weights
