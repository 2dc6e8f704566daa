# A shop's own export that needs explicit options. Files with the usual column names need only `path` and `target`.
version: 1
name: shop
events:
  path: exports/events-*.csv.gz
  columns: {user: Kunde, item: Artikel, behavior: Aktion, timestamp: [Datum, Uhrzeit]}
  encoding: cp1252
  time_format: '%d.%m.%Y %H:%M'
  behaviors: {Kauf: buy, Warenkorb: cart, Ansicht: view}
  target: buy
items:
  path: gs://shop-exports/catalogue/
  columns: {item: Artikel, category: [Abteilung, Gruppe]}
