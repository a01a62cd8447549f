"""Gathers the features of a batch on the training device."""

import numpy as np
import torch
from torch import Tensor

from compro_cli.models.torch_utils import to_device

_MAX_MEMORY_FRACTION = 0.25  # Of the GPU's free memory. The default batch size is chosen to fit in the remainder.


class DeviceFeatures:
    """Keeps `matrix`, that of a FeatureFile, on `device` if it fits, and otherwise transfers each batch's rows."""

    def __init__(self, matrix: np.ndarray, device: torch.device) -> None:
        self.matrix = matrix
        self.device = device
        is_resident = device.type == "cpu" or matrix.nbytes < _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        self._resident_matrix = torch.from_numpy(matrix).to(device) if is_resident else None

    def gather_features(self, indices: np.ndarray) -> Tensor:
        """Return the features at `indices`, shape (*indices.shape, feature_dim)."""
        if self._resident_matrix is None:
            return to_device(self.matrix[indices], self.device)
        return self._resident_matrix[to_device(indices, self.device)]
