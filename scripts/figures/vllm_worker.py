"""A vLLM worker extension, reached through /collective_rpc while the server is idle."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

WORDS_AT_ONCE = 1 << 24


def as_words(tensor: Any) -> Any:
    """All of the tensor's storage, of which it may be a view."""
    return torch.empty(0, dtype=torch.int32, device=tensor.device).set_(tensor.untyped_storage())


class Worker:
    """vLLM mixes this into its own worker, which has these two."""

    get_model: Callable[[], Any]
    model_runner: Any

    def cache_storages(self) -> list[Any]:
        return list(
            {words.data_ptr(): words for words in map(as_words, self.model_runner.kv_caches)}.values()
        )

    def scramble_weights(self) -> None:
        with torch.inference_mode():
            for weights in self.get_model().parameters():
                mean, spread = (0, weights.shape[-1] ** -0.5) if weights.dim() > 1 else (1, 0.02)
                weights.normal_(mean, spread)
        torch.cuda.synchronize()

    def fill_cache(self) -> None:
        """Reset the prefix cache afterwards."""
        with torch.inference_mode():
            for words in self.cache_storages():
                words.view(torch.bfloat16).normal_()
        torch.cuda.synchronize()

    def digest_memory(self) -> str:
        """Each word counts by its place, so one that has moved shows too."""
        storages = [*map(as_words, self.get_model().parameters()), *self.cache_storages()]
        places = torch.arange(1, 2 * WORDS_AT_ONCE, 2, device=storages[0].device)
        pieces = (piece for words in storages for piece in words.split(WORDS_AT_ONCE))
        sums = [(piece * places[: len(piece)]).sum().item() for piece in pieces]
        return hashlib.sha256(repr(sums).encode()).hexdigest()
