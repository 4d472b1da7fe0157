"""The `DataModule`, and what any loader needs in order to resume under Lightning."""
