import fcntl

import h5py

from compro_cli.features.hdf5 import open_hdf5_file


def test_metadata_cache_fits_all_names_of_legacy_group(tmp_path):
    name_count = 5000
    name_length = 1000
    with h5py.File(tmp_path / "features.h5", "w") as file:
        dataset = file.create_dataset("first_features", data=[[1.0]])
        for index in range(name_count):
            file[f"{index:0{name_length}}_features"] = dataset
    with open_hdf5_file(tmp_path / "features.h5") as file:
        max_cache_bytes = file.id.get_mdc_size()[0]
    assert max_cache_bytes > name_count * name_length


def test_open_hdf5_file_takes_no_lock(tmp_path):
    path = tmp_path / "features.h5"
    with h5py.File(path, "w") as file:
        file["a"] = 1
    with path.open("rb") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        with open_hdf5_file(path) as file:
            assert file["a"][()] == 1
    with h5py.File(path), open_hdf5_file(path) as file:
        assert file["a"][()] == 1
