"""Each bad argument raises an error that names it."""

import numpy as np
import pytest

import normops
from library_cases import normal

X = normal((2, 3, 40))
ROW = normal(40)


def read_only():
    out = np.empty_like(X)
    out.flags.writeable = False
    return out


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": 1.0}, ValueError, "x must have at least one axis"),
        ({"x": np.float32(1)}, ValueError, "x must have at least one axis"),
        ({"x": None}, TypeError, "x must hold real numbers"),
        ({"x": "text"}, TypeError, "x must hold real numbers"),
        ({"x": X.astype(complex)}, TypeError, "x must hold real numbers.*complex128"),
        ({"x": [[1j, 2]]}, TypeError, "x must hold real numbers"),
        ({"x": [[1, 2], [3]]}, ValueError, "x must be rectangular"),
        ({"x": np.ma.masked_less(X, 0)}, TypeError, "x must not have masked values"),
        ({"gamma": ROW[:-1]}, ValueError, r"gamma must have shape \(40,\).*got \(39,\)"),
        ({"gamma": 2.0}, ValueError, r"gamma must have shape \(40,\)"),
        ({"gamma": X[0]}, ValueError, r"gamma must have shape \(40,\)"),
        ({"gamma": ROW * 1j}, TypeError, "gamma must hold real numbers"),
        ({"beta": ROW[:, None]}, ValueError, r"beta must have shape \(40,\)"),
        ({"beta": [[1], [2, 3]]}, ValueError, "beta must be rectangular"),
        ({"gamma": ROW, "ndims": 2}, ValueError, r"gamma must have shape \(3, 40\)"),
        ({"eps": -1e-5}, ValueError, "eps must be one finite number, zero or more"),
        ({"eps": np.nan}, ValueError, "eps must be one finite number"),
        ({"eps": np.inf}, ValueError, "eps must be one finite number"),
        ({"eps": ROW}, ValueError, "eps must be one finite number"),
        ({"eps": "1e-5"}, TypeError, "eps must be a real number"),
        ({"eps": None}, TypeError, "eps must be a real number"),
        ({"eps": 1j}, TypeError, "eps must be a real number"),
        ({"eps": np.complex64(1j)}, TypeError, "eps must be a real number"),
        ({"ndims": 0}, ValueError, "ndims must be between 1 and x's rank, 3"),
        ({"ndims": 4}, ValueError, "ndims must be between 1 and x's rank, 3"),
        ({"ndims": 1.0}, TypeError, "ndims must be an integer"),
        ({"ndims": True}, TypeError, "ndims must be an integer"),
        ({"out": []}, TypeError, "out must be a numpy array"),
        ({"out": np.empty_like(X[0])}, ValueError, "out must have x's shape"),
        ({"out": np.empty(X.shape)}, TypeError, "out must have x's dtype"),
        ({"out": X}, ValueError, "out must not share memory with x"),
        ({"out": X[::-1]}, ValueError, "out must not share memory with x"),
        ({"out": read_only()}, ValueError, "out must be writable"),
        ({"out": np.broadcast_to(ROW, X.shape)}, ValueError, "out must not overlap itself"),
        ({"backend": "nunba"}, normops.UnknownBackendError, "backend must be one of.*numba"),
        ({"backend": ["numpy"]}, TypeError, "backend must be a name or a Backend"),
    ],
)
def test_bad_argument_is_named_even_after_good_calls(arguments, error, message):
    for _ in range(2):
        normops.layer_norm(X)
        normops.layer_norm(X, out=np.empty_like(X))
    for _ in range(2):
        with pytest.raises(error, match=message):
            normops.layer_norm(**{"x": X, **arguments})


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        (None, TypeError, "must be an array of x's shape"),
        (X[0], ValueError, "must have x's shape"),
        (X.astype(np.float64), TypeError, "must have x's dtype"),
    ],
)
def test_residual_and_gradients_must_be_like_x(other, error, message):
    with pytest.raises(error, match=f"residual {message}"):
        normops.add_rms_norm(X, other)
    with pytest.raises(error, match=f"dy {message}"):
        normops.layer_norm_backward(other, X)
    if other is not None:
        with pytest.raises(error, match=f"dresidual {message}"):
            normops.rms_norm_backward(X, X, dresidual=other)


def test_out_must_not_hold_a_parameter():
    out = np.ones_like(X)
    with pytest.raises(ValueError, match="out must not share memory with beta"):
        normops.layer_norm(X, None, out[1, 2], out=out)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_bad_tensors():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    learned = torch.ones(40, requires_grad=True)
    for arguments, error, message in [
        ({"x": x[0, 0, 0]}, ValueError, "x must have at least one axis"),
        ({"x": x * 1j}, TypeError, "x must hold real numbers"),
        ({"x": x.to(torch.float8_e5m2)}, TypeError, "x must hold real numbers"),
        ({"x": x.to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"x": torch.nested.as_nested_tensor(list(x))}, TypeError, "x must be a dense tensor"),
        ({"gamma": learned.to("meta")}, ValueError, "gamma must be on x's device"),
        ({"x": X, "gamma": learned}, TypeError, "gamma requires a gradient"),
        ({"eps": learned[0]}, ValueError, "eps must not require a gradient"),
        ({"out": np.empty_like(X)}, TypeError, "out must be a torch array"),
        ({"out": x.view(x.shape)}, ValueError, "out must not share memory with x"),
        ({"out": x.clone().requires_grad_()}, ValueError, "out must not require a gradient"),
        ({"out": x.clone(), "beta": learned}, ValueError, "beta requires a gradient"),
    ]:
        for _ in range(2):
            with pytest.raises(error, match=message):
                normops.layer_norm(**{"x": x, **arguments})


@pytest.mark.parametrize("count", [0, -1, 100_000])
def test_thread_count_must_be_in_range(count):
    with pytest.raises(ValueError, match="count must be between 1 and"):
        normops.set_num_threads(count)
