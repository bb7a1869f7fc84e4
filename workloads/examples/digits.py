"""Train a convolutional network on 8x8 images of handwritten digits.

The images ship with scikit-learn. They are from "Optical Recognition of Handwritten Digits" by
E. Alpaydin and C. Kaynak, UCI Machine Learning Repository.

    torchrun --nproc-per-node 4 workloads/examples/digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn


class DigitsDataset:
    """The digits dataset with Gaussian noise augmentation. Every fourth image is held out."""

    def __init__(self, noise: float = 0.2) -> None:
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        images = pixels.float().view(-1, 1, 8, 8) / 16
        is_validation = torch.arange(len(images)) % 4 == 0
        self.noise = noise
        self.images, self.labels = images[~is_validation], labels[~is_validation]
        self.validation = images[is_validation], labels[is_validation]

    def sample_batch(self, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        indices = torch.randint(len(self.images), (size,), generator=generator)
        noise = self.noise * torch.randn(size, 1, 8, 8, generator=generator)
        return self.images[indices] + noise, self.labels[indices]


class ConvNet(nn.Sequential):
    """A convolutional classifier with 0.6M parameters by default."""

    def __init__(self, width: int = 64) -> None:
        super().__init__(
            nn.Conv2d(1, width, 3, padding=1),
            nn.GroupNorm(1, width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.GroupNorm(1, 2 * width),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * width, 4 * width),
            nn.ReLU(),
            nn.Linear(4 * width, 10),
        )


def main() -> None:
    from ddp_loop import Trainer, build_argument_parser, parse_positive_int

    parser = build_argument_parser("Train a convolutional network.", steps=300, batch_size=16, lr=1e-3)
    parser.add_argument("--width", type=parse_positive_int, default=64, help="channels of the first layer")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    Trainer(ConvNet(options.width), DigitsDataset(), options).run()


if __name__ == "__main__":
    main()
