"""From a frame's appearance to the features that cells store."""

from torch import Tensor, nn

from vin.modules.unet import Conv


class FeatureEncoder(nn.Module):
    """Gives each pixel ``learned`` features, from ``inputs`` channels.

    Labels need no context and would only be blurred by it, so without ``context`` each pixel is encoded alone.
    """

    def __init__(self, inputs: int, learned: int, context: bool, width: int = 16) -> None:
        super().__init__()
        self.net: nn.Module = nn.Conv2d(inputs, learned, 1, bias=False)
        nn.init.normal_(self.net.weight, std=0.5)
        if context:
            self.net = nn.Sequential(Conv(inputs, width), nn.SiLU(), Conv(width, learned))

    def forward(self, image: Tensor) -> Tensor:
        return self.net(image)
