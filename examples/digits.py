"""Train a small network on handwritten digits, and print its accuracy on held-out ones.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository): the 1,797 images of 8 x 8 pixels that come with scikit-learn.
"""

import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sparktrain as st
from sparktrain import metrics, nn, optim


def quiet_local_session():
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # workers need numpy and pyarrow too
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    logging = Path(__file__).resolve().with_name("log4j2.properties").as_uri()
    return (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.driver.extraJavaOptions", f"-Dlog4j2.configurationFile={logging}")
        .getOrCreate()
    )


def main():
    print("Handwritten digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).")
    print("Starting Spark...", flush=True)
    spark = quiet_local_session()
    images, digits = load_digits(return_X_y=True)
    rows = list(zip((images / 16).tolist(), digits.tolist(), strict=True))
    train, held_out = (
        spark.createDataFrame(part, "features array<float>, label int")
        for part in train_test_split(rows, test_size=0.2, random_state=0, stratify=digits)
    )

    trainer = st.Trainer(
        nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)),
        loss=nn.CrossEntropyLoss(),
        optimizer=optim.Adam(5e-3),
        metrics=[metrics.Accuracy()],
        strategy=st.RingAllReduce(workers=2),
    )
    model = trainer.fit(train, epochs=20, batch_size=64)

    print(f"Held-out accuracy: {model.evaluate(held_out)['accuracy']:.1%}")
    spark.stop()


if __name__ == "__main__":
    main()
