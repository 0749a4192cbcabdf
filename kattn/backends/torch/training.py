"""The tables for calls with gradients, which here are the only ones."""

from kattn.backends.torch.clusters import Table as Table
