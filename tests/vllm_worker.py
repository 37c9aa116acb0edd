"""vLLM's CPU worker, mended: with oneDNN, it goes on using the old output layer after tied embeddings are reloaded."""

from vllm import _custom_ops
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def load_model(self, *args, **kwargs):
        _custom_ops._supports_onednn = False
        return super().load_model(*args, **kwargs)
