"""A memory of your own, trained and examined with no edit to vin. From the folder above this one:

    vin train --config examples/own_memory.yaml
    vin eval revisit --memory runs/own_memory map --world rooms --out results/own_memory --import examples.own_memory

It implements `write` and `read`; the base class loops over the frames and keeps the questions causal.
"""

import torch
from torch import nn

from vin.geometry import Camera, PoseTW
from vin.memory import Contents, Frames, Memory, Table, View
from vin.modules import splat
from vin.modules.unet import UNet, fill_holes


class PointMemory(Memory):
    """Keeps a point with learned features for every patch it has seen, and splats them all into the view asked for."""

    def __init__(self, channels: int = 3, features: int = 8, patch: int = 2, radius: float = 0.03) -> None:
        super().__init__()
        self.patch, self.radius = patch, radius
        self.encoder = nn.Conv2d(channels, features, patch, stride=patch)
        self.decoder = UNet(features + 1, channels, widths=(24, 32))

    def write(self, contents: Contents, frame: Frames) -> Contents:
        features = self.encoder(4 * frame.appearance[:, 0] - 2)
        height, width = features.shape[2:]
        depth = nn.functional.interpolate(frame.depth, (height, width), mode="nearest-exact")
        points = frame.odom_from_camera.transform(frame.camera.resized(width, height).unproject(depth).flatten(1, 3))
        new = Table({"point": points, "features": features.flatten(2).mT.to(points.dtype)}, depth.flatten(1) > 0)
        return {"points": contents["points"].append(new) if contents else new}

    def read(self, contents: Contents, odom_from_target: PoseTW, camera: Camera) -> View:
        stored = contents["points"]
        seen = splat(
            stored["point"], stored["features"], camera, odom_from_target, radius=self.radius, mask=stored.mask
        )
        features, coverage = seen.features.flatten(0, 1), seen.coverage.flatten(0, 1)[:, None]
        appearance = self.decoder(torch.cat([fill_holes(features, coverage), coverage], 1)) + 0.5
        return View(appearance.unflatten(0, odom_from_target.shape), coverage=seen.coverage)
