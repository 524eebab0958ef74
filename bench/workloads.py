"""The models that the benchmarks train. Each makes its own batch, from the current seed."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class Workload(nn.Module):
    """`forward(*batch(device))` is a loss."""

    unused = ""
    """Which parameters get no gradient: none, the "same" in each step, or "varying" ones."""

    def batch(self, device: torch.device) -> tuple[Tensor, ...]:
        raise NotImplementedError


class Mlp(Workload):
    """Many small tensors, so the cost of each one shows."""

    def __init__(self, tensors: int = 800, width: int = 128) -> None:
        super().__init__()
        self.width = width
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))

    def batch(self, device: torch.device) -> tuple[Tensor, ...]:
        return (torch.randn(16, self.width, device=device),)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.add(x, layer(x).tanh(), alpha=0.05)
        return x.square().mean()


class Normalised(Mlp):
    """Has a batch norm, and so three buffers, for each layer."""

    def __init__(self, tensors: int, width: int) -> None:
        super().__init__(tensors // 2, width)
        for index, layer in enumerate(self.layers):
            self.layers[index] = nn.Sequential(layer, nn.BatchNorm1d(width))


class DistilBert(Workload):
    def __init__(self, layers: int = 6, with_idle_head: bool = False) -> None:
        import transformers  # Takes seconds, and only the ranks need it.

        super().__init__()
        self.config = config = transformers.DistilBertConfig(n_layers=layers)
        self.model = transformers.DistilBertForSequenceClassification(config)
        if with_idle_head:
            self.unused = "same"
            self.lm_head = nn.Sequential(
                nn.Linear(config.dim, config.dim),
                nn.LayerNorm(config.dim),
                nn.Linear(config.dim, config.vocab_size),
            )

    def batch(self, device: torch.device) -> tuple[Tensor, ...]:
        tokens = torch.randint(self.config.vocab_size, (2, 32), device=device)
        return tokens, torch.randint(2, (2,), device=device)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=labels).loss


class ResNet18(Workload):
    def __init__(self, idle_third: bool = False) -> None:
        import transformers

        super().__init__()
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
        )
        self.model = transformers.ResNetForImageClassification(config)
        if idle_third:
            self.unused = "same"
            self.other_head = nn.Linear(512, self.model.num_parameters() // 2 // 513)

    def batch(self, device: torch.device) -> tuple[Tensor, ...]:
        return torch.randn(4, 3, 64, 64, device=device), torch.randint(1000, (4,), device=device)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.model(images, labels=labels).loss


class ResNet18WithCollectives(ResNet18):
    """Makes a small all-reduce in the backward of each batch norm, as SyncBatchNorm does."""

    def __init__(self) -> None:
        super().__init__()
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_hook(self._reduce_in_backward)

    @staticmethod
    def _reduce_in_backward(layer: nn.Module, _: object, output: Tensor) -> None:
        statistics = output.new_zeros(2 * layer.num_features)
        output.grad_fn.register_prehook(lambda _: dist.all_reduce(statistics))


class MixtureOfExperts(Workload):
    """Each of 16 tokens goes to one of 16 experts in each layer, so a rank misses about a third."""

    unused = "varying"
    _WIDTH, _EXPERTS = 256, 16

    def __init__(self) -> None:
        super().__init__()
        width = self._WIDTH
        self.routers = nn.ModuleList(nn.Linear(width, self._EXPERTS) for _ in range(4))
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(4 * self._EXPERTS)
        )

    def batch(self, device: torch.device) -> tuple[Tensor, ...]:
        return (torch.randn(16, self._WIDTH, device=device),)

    def forward(self, x: Tensor) -> Tensor:
        for layer, router in enumerate(self.routers):
            gates, choices = F.softmax(router(x), -1).max(-1)
            for choice in choices.unique().tolist():
                rows = (choices == choice).nonzero().flatten()
                expert = self.experts[layer * self._EXPERTS + choice]
                x = x.index_add(0, rows, expert(x[rows]) * gates[rows, None])
        return x.square().mean()


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "mlp": Mlp,
    "distilbert": DistilBert,
    "distilbert-idle-head": partial(DistilBert, with_idle_head=True),
    "resnet18": ResNet18,
    "experts": MixtureOfExperts,
    "resnet18-idle-third": partial(ResNet18, idle_third=True),
    "resnet18-collectives": ResNet18WithCollectives,
    "distilbert-1-layer": partial(DistilBert, layers=1),
    "narrow-4": partial(Mlp, 4, 16),
    "narrow-200": partial(Mlp, 200, 16),
    "narrow-200-buffers": partial(Normalised, 200, 16),
    "narrow-800": partial(Mlp, 800, 16),
    "narrow-8000": partial(Mlp, 8000, 16),
}
