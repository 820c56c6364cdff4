"""The shard behind a DataLossError."""

import pytest

from . import scripts

pytestmark = pytest.mark.stacks("current", "estimator")


def test_the_shard_is_named_behind_any_reader(tmp_path):
    code = """
        import tensorflow as tf
        from robust_tpu.adapters.estimator.data_loss import find_damage
        Dataset = tf.data.Dataset
        def write(folder, count, kind="", records=20, damage=lambda data: data[:2000] + b"damage" + data[2006:]):
            os.mkdir(folder)
            random = np.random.RandomState(0)
            for shard in range(count):
                with tf.io.TFRecordWriter(f"{folder}/{shard:03}", kind) as writer:
                    for _ in range(records):
                        writer.write(random.bytes(random.randint(100, 200)))
            with open(f"{folder}/{count - 3:03}", "r+b") as file:
                data = damage(file.read())
                file.seek(0), file.truncate(), file.write(data)
        def read(names, kind=""):
            def dataset(_):
                return names().interleave(lambda name: tf.data.TFRecordDataset(name, kind), 4).repeat().batch(100)
            iterator = iter(tf.distribute.OneDeviceStrategy("CPU:0").distribute_datasets_from_function(dataset))
            step = tf.function(lambda iterator: tf.size(next(iterator)))
            try:
                while True:
                    step(iterator)
            except tf.errors.DataLossError as error:
                print(json.dumps(os.path.relpath(str(find_damage(error)).partition(":")[0])))
            for name in names():
                os.remove(name.numpy())
        with open("notes.txt", "w") as file:
            file.write("This is not a TFRecord file.")
        Dataset.from_tensor_slices(["notes.txt", "some text"])
        write("many", 500)
        read(lambda: Dataset.list_files("many/*"))
        write("packed", 50, "GZIP")
        read(lambda: Dataset.from_tensor_slices(tf.io.gfile.glob("packed/*")), "GZIP")
        write("cut", 8, damage=lambda data: data[:-30])
        read(lambda: Dataset.from_tensor_slices(["cut/*"]).flat_map(Dataset.list_files))
        write("computed", 8, records=2000)  # The other shards stay open, however far the pipeline prefetches.
        read(lambda: Dataset.range(8).map(lambda number: "computed/00" + tf.as_string(number)))
    """
    result = scripts.run(tmp_path, code, "")
    assert result.outcomes == ["many/497", "packed/047", "cut/005", "computed/005"], result.stderr[-3000:]
