"""Shards whose axes disagree, with anndata, xarray and netCDF4 as the oracles."""

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from helpers import assert_same, numbered, shuffled, write

from keras_h5seq import H5Array, concatenate
from keras_h5seq.cli.main import main

LAT, LON = np.array([10.0, 20.1, 30.0]), np.array([1.0, 2.0, 3.0])


def cells(path, genes, kind, start=0):
    values = kind(numbered(4, len(genes), start=start))
    obs = pd.DataFrame(index=[f"{start}-{n}" for n in range(4)])
    data = anndata.AnnData(
        values, obs, pd.DataFrame(index=list(genes)), layers={"twice": 2 * values}
    )
    data.write_h5ad(path)
    return data


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_genes_follow_the_first_file(tmp_path, kind):
    parts = [
        cells(tmp_path / f"{k}.h5ad", g, kind, 99 * k) for k, g in enumerate(["abc", "cba", "bca"])
    ]
    expected, rows = anndata.concat(parts), shuffled(12)
    assert_same(H5Array(tmp_path, "X")[rows], dense(expected.X)[rows])
    assert_same(H5Array(tmp_path, "layers/twice")[:], dense(expected.layers["twice"]))
    assert_same(H5Array(tmp_path, "X", stack=True)[2], dense(expected.X)[8:])
    parts.append(cells(tmp_path / "3.h5ad", "dca", kind, 500))
    with pytest.raises(ValueError, match="3.h5ad lacks 'b' of .*0.h5ad, and adds 'd'.*`fields`"):
        H5Array(tmp_path, "X")
    shared = dense(anndata.concat(parts)[:, ["c", "a"]].X)
    assert_same(H5Array(tmp_path, "X", fields=["c", "a"])[:], shared)
    assert_same(H5Array(tmp_path, "X", fields="a")[:], shared[:, 1])
    with pytest.raises(KeyError, match="3.h5ad has no field 'b'"):
        H5Array(tmp_path, "X", fields=["b"])


def test_dense_matrices_of_old_anndata_have_no_attributes(tmp_path):
    for k, genes in enumerate(["abc", "cab"]):
        with h5py.File(write(tmp_path / f"{k}.h5ad", X=numbered(2, 3)), "a") as file:
            file["var/_index"] = list(genes)
            file["var"].attrs["_index"] = "_index"
    assert H5Array(tmp_path, "X")[2].tolist() == [1, 2, 0]


def test_10x_genes_go_by_id_and_are_picked_by_either_name(tmp_path):
    values = numbered(4, 3)
    for k, order in enumerate([[0, 1, 2], [2, 0, 1]]):
        matrix = scipy.sparse.csr_matrix(values[:, order])
        parts = {name: getattr(matrix, name) for name in ("data", "indices", "indptr")}
        parts |= {"shape": [3, 4], "barcodes": np.arange(4)}
        parts["features/id"] = np.array([b"E1", b"E2", b"E3"])[order]
        parts["features/name"] = np.array([b"A", b"B", b"B"])[order]
        write(tmp_path / f"{k}.h5", **{f"matrix/{name}": each for name, each in parts.items()})
    assert_same(H5Array(tmp_path, "matrix")[:], np.tile(values, (2, 1)))
    assert_same(H5Array(tmp_path, "matrix", fields=["E3", "A"])[4:], values[:, [2, 0]])
    with pytest.raises(ValueError, match="2 genes called 'B'"):
        H5Array(tmp_path, "matrix", fields=["B"])


def maps(start, count=2, lat=LAT, units="K"):
    times = pd.date_range(start, periods=count)
    values = numbered(count, 3, 3, start=times[0].dayofyear * 100)
    variable = ("time", "lat", "lon"), values, {"units": units}
    return xarray.Dataset({"a": variable}, {"time": times, "lat": lat, "lon": LON})


def saved(folder, *datasets, **options):
    paths = [folder / f"{k}.nc" for k in range(len(datasets))]
    for path, dataset in zip(paths, datasets, strict=True):
        dataset.to_netcdf(path, **options)
    return paths


@pytest.mark.parametrize("encoding", [{}, {"a": {"zlib": True}}])
def test_coordinates_and_dimensions_follow_the_first_file(tmp_path, encoding):
    parts = [maps(f"2020-01-0{day}") for day in (1, 3, 5, 7)]
    flipped = parts[1].isel(lat=slice(None, None, -1))
    stored = [
        parts[0],
        flipped.assign_coords(lat=flipped.lat.astype("f4")),
        parts[2].isel(lon=[1, 2, 0], lat=[2, 1, 0]),
        parts[3].isel(lat=[2, 1, 0]).transpose("lon", "time", "lat"),
    ]
    paths, expected = (
        saved(tmp_path, *stored, encoding=encoding),
        xarray.concat(parts, "time").a.values,
    )
    assert_same(H5Array(paths, "a")[shuffled(8)], expected[shuffled(8)])
    assert_same(H5Array(paths, "a", stack=True)[:], expected.reshape(4, 2, 3, 3))
    assert_same(H5Array(paths, "a").patches((2, 2))[[4, 8, 12]], expected[1:4, :2, :2])


def test_tiles_of_another_region_join_as_they_are(tmp_path):
    parts = maps("2020-01-01"), maps("2020-01-01", lat=LAT[::-1] + 50)
    assert_same(H5Array(saved(tmp_path, *parts), "a")[2:], parts[1].a.values)


def test_fields_line_up_by_the_names_of_their_dimensions(tmp_path):
    data = maps("2020-01-01")
    data["b"], data["c"] = (
        (-data.a).transpose("time", "lon", "lat"),
        data.a.rename(lat="level").transpose("time", "lon", "level"),
    )
    (path,) = saved(tmp_path, data)
    assert_same(H5Array(path, fields=["a", "b"])[:], np.stack([data.a, -data.a], -1))
    with pytest.raises(ValueError, match="'c' in .* cannot be lined up by name"):
        H5Array(path, fields=["a", "c"])


def test_units_that_differ_are_refused(tmp_path):
    paths = saved(tmp_path, maps("2020-01-01"), maps("2020-01-03", units="degC"))
    refused = pytest.raises(ValueError, match="0.nc has the units 'K', but .*1.nc has 'degC'")
    for options in ({"key": "a"}, {"fields": ["a"]}):
        with refused:
            H5Array(paths, **options)
        kelvin, celsius = (H5Array(path, **options) for path in paths)
        for same_steps in (lambda a: a, lambda a: (a.astype("f8") / 300).windows(2).take([0])):
            with refused:
                concatenate([same_steps(kelvin), same_steps(celsius)])
        assert_same(concatenate([kelvin, celsius + 273])[2:], celsius[:] + 273)
    with pytest.raises(ValueError, match="since 2020-01-01.*since 2020-01-03"):
        H5Array(paths, "time")


def with_units(folder, *all_units):
    """Contiguous shards in plain HDF5."""
    paths = [write(folder / f"{k}.h5", x=numbered(2)) for k in range(len(all_units))]
    for path, units in zip(paths, all_units, strict=True):
        with h5py.File(path, "a") as file:
            file["x"].attrs["units"] = units
    return paths


@pytest.mark.parametrize(
    "spellings",
    [
        ("m s-1", "m s**-1", "m/s", "m s^-1", "m.s-1", "meters per second", "s-1 m"),
        ("kg m-2 s-1", "kg/m2/s", "kg m**-2 s**-1"),
        ("K", "Kelvin", "degrees_K", ""),
        ("degC", "°C", "degrees Celsius", "degree_C", "celsius"),
        ("1", "dimensionless", "kg kg-1"),
        ("hPa", "millibars"),
        ("days since 2000-01-01", "days since 2000-1-1 00:00:00"),
    ],
    ids=lambda spellings: spellings[0],
)
def test_spellings_of_one_unit_are_joined(tmp_path, spellings):
    paths = with_units(tmp_path, *spellings)
    expected = np.tile(numbered(2), len(paths))
    assert_same(H5Array(paths)[:], expected)
    assert_same(concatenate(map(H5Array, paths))[:], expected)
    merged = [str(path) for path, units in zip(paths, spellings, strict=True) if units]
    assert main(["repack", *merged, "-o", str(tmp_path / "all.h5")]) == 0


@pytest.mark.parametrize(
    "units",
    [("m", "km"), ("m s-1", "m s"), ("ms-1", "m s-1"), ("mPa", "MPa"), ("%", "1"), ("ms", "m")],
)
def test_like_spellings_of_other_units_are_refused(tmp_path, units):
    paths = with_units(tmp_path, *units)
    with pytest.raises(ValueError, match="has the units"):
        H5Array(paths)
    first, second = map(H5Array, paths)
    with pytest.raises(ValueError, match="has the units"):
        concatenate([first, second])
    assert len(concatenate([first, second * 1])) == 4


@pytest.mark.parametrize("options", [{"key": "a"}, {"fields": ["a"]}])
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda data: data.transpose("time", "lon", "lat"), "'l..' is another axis"),
        (lambda data: data.isel(lat=slice(None, None, -1)), "its 'lat' in another order"),
        (
            lambda data: data.rename(lat="y", lon="x").transpose("time", "x", "y"),
            "has the coordinates of another axis",
        ),
    ],
)
def test_concatenate_refuses_axes_that_do_not_line_up(tmp_path, change, fault, options):
    paths = saved(tmp_path, maps("2020-01-01"), change(maps("2020-01-03")))
    with pytest.raises(ValueError, match=f"1.nc cannot be joined to .*0.nc.*{fault}"):
        concatenate([H5Array(path, **options) / 2 for path in paths])


def test_concatenate_joins_axes_that_line_up_or_that_the_user_has_turned(tmp_path):
    parts = [maps("2020-01-01"), maps("2020-01-03", lat=LAT + 50), maps("2020-01-05")]
    paths = saved(tmp_path, *parts[:2], parts[2].transpose("time", "lon", "lat"))
    first, tile, swapped = (H5Array(path, "a") for path in paths)
    joined = concatenate([first, tile, swapped.transpose(0, 2, 1)])
    assert_same(joined[:], np.concatenate([part.a for part in parts]))
    assert len(concatenate([first, first.transpose(0, 2, 1)])) == 4
    assert (
        main(["repack", str(paths[0]), str(paths[2]), "--keys", "a", "-o", str(tmp_path / "b")])
        == 2
    )


def test_concatenate_refuses_genes_and_columns_in_another_order(tmp_path):
    for name, labels in (("a", "pqr"), ("b", "pqr"), ("c", "qpr"), ("d", "pqs")):
        cells(tmp_path / f"{name}.h5ad", labels, np.asarray)
        pd.DataFrame(numbered(4, 3), columns=list(labels)).to_hdf(tmp_path / f"{name}.h5", key="X")

    def joined(suffix, other):
        return concatenate(H5Array(tmp_path / f"{name}.{suffix}", "X") for name in ("a", other))

    for suffix in ("h5ad", "h5"):
        assert len(joined(suffix, "b")) == 8
        with pytest.raises(ValueError, match="in another order"):
            joined(suffix, "c")
    with pytest.raises(ValueError, match="other genes"):
        joined("h5ad", "d")


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_windows_cross_only_files_that_follow_on(tmp_path, calendar):
    days = xarray.date_range("2020-01-01", "2020-03-30", calendar=calendar, use_cftime=True)
    year = xarray.Dataset({"a": ("time", numbered(len(days)))}, {"time": days})
    paths = [tmp_path / f"{name}.nc" for name in ("jan", "feb", "mar")]
    for month, path in enumerate(paths, 1):
        year.sel(time=f"2020-0{month}").to_netcdf(path)
    assert len(H5Array(paths, "a").windows(3, across=True)) == len(days) - 2
    H5Array(tmp_path, "a").windows(3)
    with pytest.raises(
        ValueError, match="from 'a' in .*feb.nc into 'a' in .*jan.nc.* back in time"
    ):
        H5Array(tmp_path, "a").windows(3, across=True)
    without_february = H5Array(paths[::2], fields=["a"])
    assert_same(without_february.windows(3, across=True)[:], without_february.windows(3)[:])


def test_files_of_one_time_step_each(tmp_path):
    paths = saved(tmp_path, *(maps(f"2020-01-0{day}", 1) for day in (1, 2, 3, 6, 7)))
    steps = H5Array(paths, "a", stack=True)
    assert_same(steps.windows(2, across=True)[:], steps[[[0, 1], [1, 2], [3, 4]]])


@pytest.mark.parametrize(
    ("dtype", "fill", "scale"), [("f4", -999, 0), ("f8", None, 0), ("i2", None, 0.5)]
)
def test_fill_values_are_masked_as_netcdf4_does(tmp_path, dtype, fill, scale):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 4)
        variable = file.createVariable("v", dtype, ("n",), fill_value=fill)
        variable.setncatts({"scale_factor": scale} if scale else {})
        variable[:2] = [1, 2]
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        expected = file["v"][:].filled(np.nan)
    np.testing.assert_array_equal(H5Array(tmp_path / "a.nc")[:], expected)


def test_an_attribute_called_name_makes_no_dimension_scale(tmp_path):
    with h5py.File(
        write(tmp_path / "a.h5", {"maxshape": (None, 2)}, x=numbered(3, 2)), "a"
    ) as file:
        file["x"].attrs["NAME"] = "mine"
    assert_same(H5Array(tmp_path / "a.h5")[:], numbered(3, 2))


def gene_index(file, form, genes):
    """Name the genes in one of the ways in which AnnData has stored the index of `var`."""
    categories, codes = np.unique(list(genes), return_inverse=True)
    categories = categories.astype("S")
    if form == "records":
        file["var"] = np.rec.fromarrays([np.array(list(genes), "S")], names="symbol")
        return
    var = file.create_group("var")
    var.attrs.update({"_index": "_index", "column-order": np.array([], "S")})
    var.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
    var["_index"] = codes
    var["__categories/_index"] = categories
    var["_index"].attrs["categories"] = var["__categories/_index"].ref


def test_genes_in_a_categorical_index_follow_the_first_file(tmp_path):
    parts = []
    for number, genes in enumerate(["ABC", "CAB"]):
        part = cells(tmp_path / f"{number}.h5ad", genes, np.asarray, 99 * number)
        with h5py.File(tmp_path / f"{number}.h5ad", "a") as file:
            del file["var/_index"]
            anndata.io.write_elem(file["var"], "_index", pd.Categorical(list(genes)))
        parts.append(part)
    assert_same(H5Array(tmp_path, "X")[:], anndata.concat(parts).X)
    assert_same(H5Array(tmp_path, "X", fields="C")[:], anndata.concat(parts).X[:, 2])


@pytest.mark.parametrize("form", ["records", "codes"])
def test_genes_in_the_indexes_of_older_anndata(tmp_path, form):
    for number, genes in enumerate(["ABC", "CAB"]):
        with h5py.File(write(tmp_path / f"{number}.h5ad", X=numbered(2, 3)), "a") as file:
            gene_index(file, form, genes)
    assert H5Array(tmp_path, "X")[2].tolist() == [1, 2, 0]


@pytest.mark.parametrize("name", ["var_names", "Gene", "ensembl_id"])
def test_looms_genes_follow_the_first_file(tmp_path, name):
    for number, genes in enumerate(["ABC", "CAB"]):
        attributes = {f"row_attrs/{name}": np.array(list(genes), "S")}
        attributes["row_attrs/chromosome"] = np.array([b"1", b"1", b"X"])
        write(tmp_path / f"{number}.loom", matrix=numbered(2, 3).T, **attributes)
    assert H5Array(tmp_path, "matrix", axis=-1)[2].tolist() == [1, 2, 0]


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning", "ignore::UserWarning:anndata")
def test_categories_of_anndata_before_0_7(tmp_path, capsys):
    for number, kinds in enumerate([[b"B", b"T"], [b"NK", b"T"]]):
        obs = np.rec.fromarrays(
            [[b"a", b"b", b"c"], np.array([1, 0, 1], "i1"), [0.5, 1.5, 2.5]],
            names="index,kind,size",
        )
        var = np.rec.fromarrays([[b"A", b"B"]], names="index")
        uns = {"uns/kind_categories": np.array(kinds)}
        write(tmp_path / f"{number}.h5ad", X=numbered(3, 2), obs=obs, var=var, **uns)
    obs = pd.concat([anndata.read_h5ad(tmp_path / f"{n}.h5ad").obs for n in range(2)])
    assert H5Array(tmp_path, "obs", fields="kind")[:].tolist() == obs["kind"].tolist()
    both = H5Array(tmp_path, "obs", fields=["size", "kind"])
    assert both[:].tolist() == obs[["size", "kind"]].to_numpy().tolist()
    main(["inspect", str(tmp_path)])
    assert "fields='kind').encode()" in capsys.readouterr().out


def on_grid(start, lat, name="lat"):
    values = np.add.outer([0, 1000], lat)
    coordinates = {"time": pd.date_range(start, periods=2), name: lat}
    return xarray.Dataset({"a": (("time", name), values)}, coordinates)


@pytest.mark.parametrize("name", ["lat", "latitude"])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_coordinates_that_differ_by_rounding_or_by_name_are_aligned(tmp_path, name, dtype):
    ascending = np.arange(-90, 90.05, 0.1)
    descending = np.arange(90, -90.05, -0.1).astype(dtype)
    parts = [on_grid("2020-01-01", ascending)]
    parts += [on_grid(f"2020-01-0{day}", descending, name) for day in (3, 5)]
    joined = H5Array(saved(tmp_path, *parts), "a")
    np.testing.assert_allclose(joined[:], np.tile(parts[0].a, (3, 1)), atol=1e-4)


def test_a_grid_that_is_shifted_by_half_a_cell_is_joined_as_it_is(tmp_path):
    parts = on_grid("2020-01-01", np.arange(50.0)), on_grid("2020-01-03", np.arange(49.5, 0, -1))
    assert_same(H5Array(saved(tmp_path, *parts), "a")[2:], parts[1].a.values)


def test_dimensions_that_are_both_renamed_and_swapped_are_refused(tmp_path):
    other = maps("2020-01-03").rename(lat="y", lon="x").transpose("time", "x", "y")
    with pytest.raises(ValueError, match="'x' of 'a' in .*1.nc has the coordinates of another"):
        H5Array(saved(tmp_path, maps("2020-01-01"), other), "a")


@pytest.mark.parametrize("units", ["°C", "µK"])
def test_units_beyond_ascii_are_compared_too(tmp_path, units):
    paths = saved(tmp_path, maps("2020-01-01"), maps("2020-01-03", units=units))
    with pytest.raises(ValueError, match=f"0.nc has the units 'K', but .*1.nc has '{units}'"):
        H5Array(paths, "a")
