"""vLLM's CPU worker, mended: with oneDNN, it goes on using the old output layer after tied embeddings are reloaded."""

import torch
from vllm import _custom_ops
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def load_model(self, *args, **kwargs):
        _custom_ops._supports_onednn = False
        return super().load_model(*args, **kwargs)


class SleepingWorker(Worker):
    """Loses its weights in sleep as a GPU's worker does, which keeps a copy only at level 1. A CPU's never sleeps."""

    @torch.inference_mode()
    def sleep(self, level=1):
        self.kept = {name: weight.clone() for name, weight in self.get_model().named_parameters() if level == 1}
        for weight in self.get_model().parameters():
            weight.zero_()

    @torch.inference_mode()
    def wake_up(self, tags=None):
        for name, weight in self.kept.items() if tags is None or "weights" in tags else ():
            self.get_model().get_parameter(name).copy_(weight)

    def is_empty(self):
        return not any(weight.any() for weight in self.get_model().parameters())
