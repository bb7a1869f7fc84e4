"""Train a character transformer on the Python language reference.

The text is `pydoc_data.topics` from the standard library: (c) Python Software Foundation, PSF license.

    torchrun --nproc-per-node 4 workloads/examples/char_lm.py
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

VOCABULARY_SIZE = 128
HEAD_WIDTH = 32
VALIDATION_CHARACTERS = 16384


class Corpus:
    """Sequences of `context` characters with next-character targets. Every tenth paragraph is held out."""

    def __init__(self, context: int = 64) -> None:
        # Topics quote each other, and a repeated paragraph would leak into the validation text.
        paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
        self.context = context
        self.text = self._encode_paragraphs(
            [paragraph for index, paragraph in enumerate(paragraphs) if index % 10]
        )
        windows = self._encode_paragraphs(paragraphs[::10]).unfold(0, context + 1, context)
        windows = windows[:: max(len(windows) * context // VALIDATION_CHARACTERS, 1)]
        self.validation = windows[:, :-1], windows[:, 1:]

    def sample_batch(self, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        windows = self.text.unfold(0, self.context + 1, 1)
        samples = windows[torch.randint(len(windows), (size,), generator=generator)]
        return samples[:, :-1], samples[:, 1:]

    @staticmethod
    def _encode_paragraphs(paragraphs: list[str]) -> Tensor:
        text = bytearray("\n\n".join(paragraphs), "ascii", "replace")
        return torch.frombuffer(text, dtype=torch.uint8).long()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor) -> Tensor:
        query, key, value = self.to_heads(states).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.from_heads(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class CharTransformer(nn.Module):
    """A causal character-level transformer with 1.4M parameters by default."""

    def __init__(self, width: int = 192, layers: int = 3, context: int = 64) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY_SIZE, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY_SIZE))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        positions = torch.arange(text.shape[1], device=text.device)
        return self.head(self.blocks(self.characters(text) + self.positions(positions)))


def main() -> None:
    from ddp_loop import Trainer, build_argument_parser, parse_positive_int

    parser = build_argument_parser("Train a character transformer.", steps=300, batch_size=4, lr=2e-3)
    parser.add_argument("--width", type=parse_positive_int, default=192, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=parse_positive_int, default=3, help="transformer blocks")
    parser.add_argument("--context", type=parse_positive_int, default=64, help="sequence length")
    options = parser.parse_args()
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    torch.manual_seed(options.seed)
    model = CharTransformer(options.width, options.layers, options.context)
    Trainer(model, Corpus(options.context), options).run()


if __name__ == "__main__":
    main()
