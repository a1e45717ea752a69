"""A small model with each way of using a weight that streaming must get right."""

import torch
from torch import nn

import tensorlift

WIDTH = 128
BLOCK = 2 * 4 * WIDTH * WIDTH * 4  # the matrices of one block, in bytes
BUDGET = 5 * BLOCK


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1024, WIDTH))

    def forward(self, length):
        return self.table[:length]


class Model(nn.Module):
    def __init__(self, blocks=12, vocabulary=2000):
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocabulary, WIDTH), Positions()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, order=None):
        positions = self.positions(tokens.shape[1])  # a view of a weight, used long after its module has returned
        x = self.embed(tokens)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        x = x @ self.mix + self.blocks[1].up.weight.T[:, :WIDTH].sum(0) + positions + self.shift
        return self.head(x.transpose(0, 1))


def report(model):
    return tensorlift.Streamer.of(model).stats()


def moved(model):
    return report(model)["bytes_from_storage"] + report(model)["bytes_from_ram"]
