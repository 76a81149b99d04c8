import torch


class Embedding(torch.nn.Module):
    def __init__(self, n_mels, width):
        super().__init__()
        self.linear = torch.nn.Linear(n_mels, width)

    def forward(self, features, lengths):
        return self.linear(features).tanh().mean(dim=1, keepdim=True)
