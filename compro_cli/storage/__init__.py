"""Input discovery, atomic outputs and the journal of a resumable job."""
