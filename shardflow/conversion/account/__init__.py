"""Works out what a job does with each stored key and file, and refuses a job that would lose one without a reason."""
