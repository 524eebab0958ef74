"""An early-exit network on scikit-learn's digits. An ordinary DDP script:

    gradsync run --nproc-per-node 2 examples/digits_early_exit.py

Each batch trains a depth that its rank draws at random, and the decoder is never trained, so some
gradients are missing in every step. Under torchrun, DDP stops at the second step.
"""

import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

PIXELS, WIDTH, DEPTH, CLASSES = 64, 96, 3, 10
EPOCHS = 20
CONFIDENT = 0.95


class EarlyExitNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        inputs = [PIXELS] + [WIDTH] * (DEPTH - 1)
        self.layers = nn.ModuleList(nn.Linear(size, WIDTH) for size in inputs)
        self.exits = nn.ModuleList(nn.Linear(WIDTH, CLASSES) for _ in inputs)
        self.decoder = nn.Linear(WIDTH, PIXELS)

    def forward(self, x: Tensor, depth: int = DEPTH) -> list[Tensor]:
        """The logits of the first `depth` exits."""
        logits = []
        for layer, head in zip(self.layers[:depth], self.exits[:depth], strict=True):
            x = layer(x).relu()
            logits.append(head(x))
        return logits


def load() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
    train_x, test_x, train_y, test_y = train_test_split(x, y, test_size=0.2, random_state=0)
    return TensorDataset(train_x, train_y), TensorDataset(test_x, test_y)


@torch.no_grad()
def evaluate(model: nn.Module, images: Tensor, labels: Tensor) -> str:
    """Each image leaves by the first exit that is confident."""
    confidence, guesses = torch.stack(model(images)).softmax(-1).max(-1)
    confidence[-1] = 1
    taken = (confidence >= CONFIDENT).int().argmax(0)
    accuracy = (guesses.gather(0, taken[None])[0] == labels).float().mean()
    exits = taken.bincount(minlength=DEPTH).tolist()
    return f"accuracy {accuracy:.1%} on {len(labels)} held-out digits; images by exit: {exits}"


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    depths = random.Random(rank)
    train, test = load()
    sampler = DistributedSampler(train)
    loader = DataLoader(train, batch_size=24, sampler=sampler)
    model = DistributedDataParallel(EarlyExitNet())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with tqdm(total=EPOCHS * len(loader), desc="training", unit="step", disable=rank > 0) as bar:
        for epoch in range(EPOCHS):
            sampler.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                logits = model(images, depths.randint(1, DEPTH))
                loss = sum(F.cross_entropy(each, labels) for each in logits) / len(logits)
                loss.backward()
                optimizer.step()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
    if rank == 0:
        print(evaluate(model, *test.tensors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
