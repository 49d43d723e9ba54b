"""Image metrics, as super-resolution papers define them. Images are (B, 3, H, W) in 0..1."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..imaging.color import compute_luma
from ..imaging.resize import resize_with_padding

MIN_MSE = 1e-10  # limits PSNR to 100 dB
LUMA_BLACK_LEVEL = 16 / 255
SSIM_WINDOW_SIZE, SSIM_WINDOW_SIGMA = 11, 1.5
SSIM_C1, SSIM_C2 = 0.01**2, 0.03**2


def compute_psnr(output: Tensor, target: Tensor) -> float:
    """Return the PSNR of the luma channel in dB."""
    mse = F.mse_loss(compute_luma(output), compute_luma(target))
    return float(-10 * mse.clamp_min(MIN_MSE).log10())


def compute_ssim(output: Tensor, target: Tensor) -> float:
    """Return the SSIM (Wang et al., 2004) of the luma channel, with a Gaussian window."""
    x, y = compute_luma(output) + LUMA_BLACK_LEVEL, compute_luma(target) + LUMA_BLACK_LEVEL
    offsets = torch.arange(SSIM_WINDOW_SIZE, device=x.device) - SSIM_WINDOW_SIZE // 2
    window = torch.softmax(-(offsets**2) / (2 * SSIM_WINDOW_SIGMA**2), dim=0)
    moments = torch.cat([x, y, x * x, y * y, x * y])
    for shape in (1, 1, -1, 1), (1, 1, 1, -1):
        moments = F.conv2d(moments, window.view(shape))
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = moments.chunk(5)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * product + SSIM_C1) / (squares + SSIM_C1)
    structure = (2 * (mean_xy - product) + SSIM_C2) / (mean_xx + mean_yy - squares + SSIM_C2)
    return float((luminance * structure).mean())


def compute_lr_consistency_error(output: Tensor, inputs: Tensor) -> float:
    """Return the mean absolute error, in 8-bit levels, of `output` downscaled to `inputs`."""
    return 255 * float(F.l1_loss(resize_with_padding(output, *inputs.shape[-2:]), inputs))


class FeatureMoments:
    """The running mean and covariance of feature vectors, in float64 on the CPU."""

    def __init__(self) -> None:
        self.count = 0
        self.sum = self.outer_product_sum = torch.zeros((), dtype=torch.float64)

    def add_features(self, features: Tensor) -> None:
        """Accumulate (N, C) feature vectors."""
        features = features.cpu().double()
        self.count += len(features)
        self.sum = self.sum + features.sum(0)
        self.outer_product_sum = self.outer_product_sum + features.T @ features

    @property
    def mean(self) -> Tensor:
        return self.sum / self.count

    @property
    def covariance(self) -> Tensor:
        return (self.outer_product_sum - self.sum.outer(self.mean)) / max(self.count - 1, 1)


def compute_frechet_distance(first: FeatureMoments, second: FeatureMoments) -> float:
    """Return the squared Frechet distance between two Gaussians, as in FID."""
    # trace(sqrt(A B)) equals trace(sqrt(sqrt(A) B sqrt(A))), whose argument is symmetric.
    eigenvalues, eigenvectors = torch.linalg.eigh(first.covariance)
    root = eigenvectors * eigenvalues.clamp_min(0).sqrt() @ eigenvectors.T
    cross_trace = torch.linalg.eigvalsh(root @ second.covariance @ root).clamp_min(0).sqrt().sum()
    traces = first.covariance.trace() + second.covariance.trace()
    return float(
        ((first.mean - second.mean).square().sum() + traces - 2 * cross_trace).clamp_min(0)
    )
