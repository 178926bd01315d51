"""The quadratic program that an MPC solves at each step, using SciPy's compiled active-set solver."""

import numpy as np
from scipy.optimize import nnls


class QuadraticProgram:
    """Minimize (u - u0)' H (u - u0) subject to |G u + offset| <= limits. `H` must be positive definite."""

    def __init__(self, H: np.ndarray, G: np.ndarray, limits: np.ndarray) -> None:
        self.G = G
        self.limits = limits
        self._v_to_u = np.linalg.inv(np.linalg.cholesky(H)).T  # a change of variables that makes the cost |v|^2
        self._constraint_normals = np.vstack([G @ self._v_to_u, -G @ self._v_to_u]).T

    def solve(self, unconstrained_optimum: np.ndarray, offset: np.ndarray) -> np.ndarray | None:
        """Return the optimal u for u0 = `unconstrained_optimum`, or None if the constraints are infeasible."""
        constraint_values = self.G @ unconstrained_optimum + offset
        if (np.abs(constraint_values) <= self.limits).all():
            return unconstrained_optimum
        # The minimum-norm v under linear constraints follows from one non-negative least-squares fit
        # (Lawson and Hanson's "least distance programming").
        slack = np.concatenate([self.limits - constraint_values, self.limits + constraint_values])
        matrix = -np.vstack([self._constraint_normals, slack])
        target = np.eye(len(unconstrained_optimum) + 1)[-1]
        weights, residual_norm = nnls(matrix, target, maxiter=50 * len(slack))
        residual = matrix @ weights - target
        if residual_norm > 1e-6:
            return unconstrained_optimum - self._v_to_u @ residual[:-1] / residual[-1]
        return None
