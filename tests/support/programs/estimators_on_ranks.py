"""Run by test_estimators.py on three or more ranks; rank 0 has only one class and rank 1 has no rows."""

import numpy as np
import pandas as pd
import pytest
from mpi4py import MPI
from sklearn.base import clone

from mpilin import LinearClassifier, LinearRegressor, TreeClassifier

comm = MPI.COMM_WORLD.Dup()
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 4))
z = X @ [1, -1, 0, 2] + rng.logistic(size=200)
X = X[np.argsort(z)]
z = np.sort(z)
y = np.array(["low", "middle", "high"])[np.digitize(z, [-1, 1])]
frame = pd.DataFrame({"a": X[:, 0], "town": np.where(X[:, 3] > 1, "Leeds", np.where(z > 2, "York", "Hull"))})
local_rows = slice(*[0, 20, *np.linspace(20, 200, comm.size - 1, dtype=int)][comm.rank : comm.rank + 2])

# A user message that stays pending throughout, with the same tag as sendrecv.
pending_send = comm.Isend(np.arange(3.0), (comm.rank + 1) % comm.size)

for serial_estimator, data, labels, method in [
    (LinearClassifier(tol=1e-12), X, y, "predict_proba"),
    (LinearRegressor(l2=1, tol=1e-12), frame, z, "predict"),
    (LinearClassifier(l2=1, tol=1e-12), X, np.where(X[:, :2] > z[:, None], "yes", "no"), "predict_proba"),
    (TreeClassifier(max_depth=3), X, y, "predict_proba"),
]:
    distributed_estimator = clone(clone(serial_estimator).set_params(comm=comm)).fit(
        data[local_rows], labels[local_rows]
    )
    predictions = getattr(distributed_estimator, method)(data)
    assert distributed_estimator.summary_["ranks"] == comm.size and (predictions == comm.bcast(predictions)).all()
    assert predictions == pytest.approx(getattr(serial_estimator.fit(data, labels), method)(data), abs=1e-4)

for serial_estimator, labels, columns in [
    (LinearRegressor(model="cox", tol=1e-12), np.exp(z / 4), {"event": X[:, 1] > -1, "strata": frame.town}),
    (LinearRegressor(standard_errors=True), z, {"absorb": frame.town, "cluster": np.arange(200) % 9}),
]:
    local_columns = {role: values[local_rows] for role, values in columns.items()}
    distributed_estimator = (
        clone(serial_estimator).set_params(comm=comm).fit(X[local_rows], labels[local_rows], **local_columns)
    )
    assert distributed_estimator.coef_ == pytest.approx(serial_estimator.fit(X, labels, **columns).coef_, abs=1e-4)

is_faulty_rank = comm.rank == 2
for estimator, arguments, message in [
    (LinearRegressor(comm=comm), (X * (np.nan if is_faulty_rank else 1), z), "rank 2: .*NaN"),
    (LinearRegressor(comm=comm), (X[:, : 4 - is_faulty_rank], z), "differ in features"),
    (LinearRegressor(comm=comm), (X, z[is_faulty_rank:]), "rank 2: y must"),
    (LinearRegressor(comm=comm), (X, z, np.ones(200) if is_faulty_rank else None), "sample_weight"),
    (LinearRegressor(comm=comm), (frame if is_faulty_rank else X, z), "is a data frame"),
    (LinearRegressor(comm=comm, l2=comm.rank), (X, z), "differ in l2"),
    (LinearClassifier(comm=comm), (X, y if is_faulty_rank else z > 0), "text on some ranks"),
]:
    with pytest.raises(ValueError, match=message):
        estimator.fit(*arguments)

comm.Recv(message := np.zeros(3), (comm.rank - 1) % comm.size)
pending_send.Wait()
assert message.tolist() == [0, 1, 2]

freed = []
comm.Set_attr(MPI.Comm.Create_keyval(copy_fn=True, delete_fn=lambda *_: freed.append(True)), 1)
LinearRegressor(l2=1, comm=comm).fit(X, z)
assert freed == [True], "a fit frees its one copy of the communicator"
print("agreed")
