"""Frozen batch norm, for pretrained backbones that are fine-tuned on small batches."""

from torch import Tensor, nn


class FrozenNorm(nn.Module):
    """Batch norm with fixed statistics and scale: a constant affine map."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        for name, value in norm.state_dict().items():
            self.register_buffer(name, value)
        self.eps = norm.eps
        self.act = getattr(norm, "act", nn.Identity())  # some of timm's norms include their activation

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return self.act(x)


def freeze_norms(body: nn.Module) -> None:
    for name, norm in list(body.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            body.set_submodule(name, FrozenNorm(norm))
