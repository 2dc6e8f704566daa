"""Operations on whole tables: merging a catalogue, deduplicating a log, and checking one against the other."""
