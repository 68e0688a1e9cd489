"""For spark-submit: `job.py CHECKPOINT MODEL`. It waits in epoch 3 while the file `hold` exists."""

import os
import sys
import time

from pyspark.sql import SparkSession

import sparktrain as st
from sparktrain import nn, optim

HOLD = os.path.abspath("hold")


class Waits(nn.Dropout):
    def backward(self, grad):
        while self.training and self.replica_context.stream[2] == 25 and os.path.exists(HOLD):
            time.sleep(0.1)
        return super().backward(grad)


spark = SparkSession.builder.getOrCreate()
df = spark.range(200).selectExpr("array(sin(id), cos(id)) as features", "sin(3 * id) as label")
trainer = st.Trainer(
    nn.Sequential(nn.Linear(2, 8), nn.ReLU(), Waits(0.1), nn.Linear(8, 1)),
    loss=nn.MSELoss(),
    optimizer=optim.Adam(0.01),
    strategy=st.RingAllReduce(workers=4),
)
trainer.fit(df, epochs=4, batch_size=20, checkpoint=sys.argv[1]).save(sys.argv[2])
if len(sys.argv) > 3:
    trainer.fit(df, epochs=4, batch_size=20).save(sys.argv[3])
