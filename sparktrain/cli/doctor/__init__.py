"""`sparktrain doctor`: can this cluster train, and how?"""

from sparktrain.cli.doctor.examination import examine

__all__ = ["examine"]
