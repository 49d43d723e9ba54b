"""DTWSR (Du et al., arXiv 2511.01175): a conditional denoiser of wavelet spectra.

The config selects optional parts, and with them what `DTWSR.forward` predicts. T is `config.steps`,
D the transformer (`denoiser`), P the `BasePredictor` (`draft`), and P' is P with the `WeightDeltas`
(`redraft`) added to its tail.

    draft_blocks  redraft_after  timestep T  timesteps < T  D is conditioned on
    0             ignored        D           D              the input image
    > 0           0              P           P + D          P's features
    > 0           > 0            P           P' + D         P' features

`descreen` filters the D term in the last two rows. `retouch_blocks` passes the prediction at
timestep 1 through the `PixelRefiner` (`retouch`) in every row. The first row is the paper's model.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from ..config import DTWSRConfig
from ..imaging.resize import resize_bicubic
from .base_predictor import BasePredictor, WeightDeltas
from .denoiser import Denoiser
from .patches import compute_neighborhood_median, pack_spectrum, unpack_spectrum
from .refiner import PixelRefiner
from .wavelet import compute_dwt2, compute_idwt2, get_filter_bank

# Without `residual_gain`, the spectrum is that of the image mapped from 0..1 to -1..1.
DEFAULT_BASE, DEFAULT_GAIN = 0.5, 2.0
PREDICTOR_FEATURE_SCALE = 0.05  # a trained predictor's features are far larger than pixel values


class Condition(NamedTuple):
    """Everything that the network computes from the input image. No timestep changes it."""

    base: Tensor  # the image that a zero spectrum represents: bicubic (B, 3, H, W), or a scalar
    low_band_inputs: Tensor  # the input image at the low band's size
    first_estimate: Tensor | None = None  # P; None without a predictor
    # The remaining fields are None if only `first_estimate` was requested.
    later_base: Tensor | None = None  # P or P', to which D is added; None without a predictor
    tokens: Tensor | None = None  # D's condition tokens
    features: Tensor | None = None  # the output of D's stem, for the refiner


class DTWSR(nn.Module):
    """The network. Images are (B, 3, H, W) in 0..1; `model.patches` defines packed spectra.

    Args:
        config: The hyperparameters.
        bank: Wavelet filters (2, taps). The default looks up `config.wavelet` in PyWavelets.
    """

    bank: Tensor

    def __init__(self, config: DTWSRConfig, bank: Tensor | None = None) -> None:
        super().__init__()
        self.config = config
        self.gain = config.residual_gain or DEFAULT_GAIN
        self.register_buffer("bank", get_filter_bank(config.wavelet) if bank is None else bank)
        # Checkpoints store these attribute names, and optimizer state depends on their order.
        self.draft = BasePredictor(config) if config.draft_blocks else None
        self.denoiser = Denoiser(config)
        self.retouch = PixelRefiner(config) if config.retouch_blocks else None
        self.redraft = WeightDeltas(config) if config.delta_block_indices else None

    def encode_condition(
        self, inputs: Tensor, need_first_step: bool = True, need_later_steps: bool = True
    ) -> Condition:
        """Run the parts of the network that do not depend on the timestep.

        Args:
            inputs: Low-resolution images whose sides are multiples of `config.input_multiple`.
            need_first_step: If False, P' substitutes for P and P's tail is skipped. The later
                timesteps see the first estimate only through heavy noise.
            need_later_steps: If False, `forward` accepts only timestep `config.steps`.
        """
        config = self.config
        height, width = (side * config.scale for side in inputs.shape[-2:])
        if config.residual_gain:
            base = resize_bicubic(inputs, height, width)
        else:
            base = inputs.new_full((), DEFAULT_BASE)
        # At the low band's size, the input's patches cover the same cells as the sub-bands'.
        inputs = resize_bicubic(inputs, height >> config.levels, width >> config.levels)
        if self.draft is None:
            tokens, features = self.denoiser.embed_condition(2 * inputs - 1)
            return Condition(base, inputs, tokens=tokens, features=features)

        trunk_features = self.draft(2 * inputs - 1)
        if not need_later_steps:
            return Condition(base, inputs, self.draft.predict_spectrum(trunk_features))
        # The later timesteps' losses must not reach the predictor, hence the `detach` calls.
        if self.redraft is None:
            first_estimate = self.draft.predict_spectrum(trunk_features)
            later_base, features = first_estimate.detach(), trunk_features.detach()
        else:
            later_base, features = self.redraft(trunk_features.detach(), self.draft)
            first_estimate = (
                self.draft.predict_spectrum(trunk_features) if need_first_step else later_base
            )
        tokens, features = self.denoiser.embed_condition(PREDICTOR_FEATURE_SCALE * features)
        return Condition(base, inputs, first_estimate, later_base, tokens, features)

    def forward(self, noisy: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        """Predict the clean spectrum, with a separate timestep for each batch item.

        Args:
            noisy: A packed spectrum x_t.
            timestep: Integers (B,) from 1 to `config.steps`.
            condition: The result of `encode_condition`.

        Returns:
            A float32 packed spectrum with the shape of `noisy`.
        """
        is_first, is_last = timestep == self.config.steps, timestep == 1
        if condition.first_estimate is not None and is_first.all():
            return condition.first_estimate
        clean = self.denoise_spectrum(noisy, timestep, condition)
        if self.retouch is not None and is_last.any():
            refined = self.images_to_spectrum(
                self.refine_spectrum(clean, condition), condition.base
            )
            clean = refined.where(is_last.view(-1, 1, 1, 1), clean)
        if condition.first_estimate is None:
            return clean
        return condition.first_estimate.where(is_first.view(-1, 1, 1, 1), clean)

    def denoise_spectrum(self, noisy: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        """Return the prediction in the table's column for timesteps < T, before the refiner."""
        clean: Tensor = self.denoiser(noisy, timestep, condition.tokens)
        if condition.later_base is None:
            return clean
        if self.config.descreen:
            clean = clean - compute_neighborhood_median(clean)
        return condition.later_base + clean

    def refine_spectrum(self, clean: Tensor, condition: Condition) -> Tensor:
        """Convert the denoised spectrum of timestep 1 to images, through the refiner if any."""
        images = self.spectrum_to_images(clean, condition.base)
        if self.retouch is not None:
            images = self.retouch(images, condition.low_band_inputs, condition.features)
        return images

    def images_to_spectrum(self, images: Tensor, base: Tensor | float = 0.0) -> Tensor:
        """Return the packed spectrum of `(images - base) * gain`."""
        bands = compute_dwt2((images - base) * self.gain, self.bank, self.config.levels)
        return pack_spectrum(bands, self.config)

    def spectrum_to_images(self, spectrum: Tensor, base: Tensor | float = 0.0) -> Tensor:
        """Invert `images_to_spectrum`."""
        return compute_idwt2(unpack_spectrum(spectrum, self.config), self.bank) / self.gain + base
