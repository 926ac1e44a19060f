"""`--warm`: restarts that fork from an interpreter which has done the imports already."""
