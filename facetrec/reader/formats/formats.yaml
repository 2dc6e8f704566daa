# The aliases of each column, in order of preference. Case, spaces and punctuation are ignored.
aliases:
  user: [user, user_id, uid, customer_id, customer, visitor_id, visitor, reviewer_id, member_id, account_id, buyer_id,
         shopper_id, client_id, user_name, reviewer, user_pseudo_id]
  item: [item, item_id, iid, product_id, parent_asin, asin, movie_id, article_id, book_id, listing_id, id, sku, sku_id,
         product_sku, product_code, item_code, stock_code, isbn, product]
  behavior: [behavior, behaviour, behavior_type, behaviour_type, event_type, event, event_name, action, action_type,
             interaction, interaction_type, activity, type]
  timestamp: [timestamp, unix_review_time, event_time, event_timestamp, ts, unix_time, epoch, timestamp_ms, date_time,
              occurred_at, created_at, created, action_time, order_time, review_time, reviewed_at, time, date,
              event_date, review_date, order_date, purchase_date, invoice_date]
  session: [session, session_id, user_session, anonymous_id, visit_id, user_pseudo_id]
  event_id: [event_id]
  sequence: []  # only read if the config maps it
  status: [financial_status, order_status, status]
  order: [order, order_id, order_number, order_no, invoice, invoice_id, invoice_no, invoice_number, transaction_id,
          basket_id, receipt_id]
  quantity: [quantity, qty, units, item_quantity]
  rating: [rating, overall, stars, star_rating, ratings, review_score, score, book_rating, user_rating, review_rating,
           recommend, recommended, is_recommended, voted_up, thumbs_up, liked]
  review: [review, review_text, review_body, text, body, comment, content]
  title: [title, product_title, product_name, item_name, name]
  description: [description, product_description, item_description, desc, body_html]
  category: [category, categories, category_path, item_category, product_category, category_id, category_code,
             category_name, genres, genre, product_type]
  brand: [brand, brand_name, brand_id, manufacturer, vendor]
  available: [available, is_available, availability, in_stock]
  group: [group, group_id, item_group_id, variant_group]
  price: [price, unit_price, item_price, product_price, sale_price, list_price]
  boost: [boost]
  # The timestamp of a catalogue row. These take precedence over the aliases of `timestamp`.
  updated: [snapshot_date, snapshot_time, snapshot_at, snapshot, as_of, as_of_date, valid_from, effective_date, updated_at,
            updated, last_updated, modified_at, last_modified, date_modified, export_date, dt, ds, day]
  # The columns of a catalogue that has one property per row, and of a category tree.
  property: [property]
  value: [value]
  parent: [parent_id, parent, parent_category, parent_category_id]

# Less reliable aliases. The reader never maps them itself; `init` may, and then writes them into the config.
guessed_aliases:
  user: [customer_email, buyer_email, billing_email, email, email_address, customer_number, customer_no]
  item: [aid, variant_sku, item_sku, line_item_sku, item_number, product_number, ean, gtin, upc, app_id, game_id]
  timestamp: [date_created, created_date, ordered_at, placed_at, purchased_at, paid_at, transaction_date, sale_date,
              order_purchase_timestamp, dt, ds, day]
  title: [movie_title, book_title, line_item_name]

# Strings that mean a missing value.
markers: [NA, N/A, n/a, '#N/A', <NA>, 'NULL', 'Null', 'null', '\N', (not set), (null), None, NaN, nan, undefined]

# The order statuses that cancel a purchase.
cancelled_statuses: [refunded, returned, cancelled, canceled, voided, void, wc-refunded, wc-cancelled]
# The statuses of a failed payment. It is no purchase, and cancels none, since the order may be paid later.
failed_statuses: [failed, wc-failed]
# The behaviours that are returns.
return_behaviors: [return, returned, refund, refunded, order_refunded]

# The behaviours that are purchases. `init` proposes the first that a log has as the target.
purchase_behaviors: [buy, purchase, purchased, purchases, transaction, order, ordered, orders, bought, order_completed,
                     order_placed, sale, paid, payment, conversion, checkout]

# A file has the first format that matches it. A format has these keys:
#   signature_columns    it matches a file that has all these columns
#   line_pattern         otherwise, it matches if this regex is found in at least half of the file's first lines
#   flag_columns         columns in which a 1 stands for the column's name
#   inherited_columns    columns that are only filled in the first row of each `group`
#   unavailable_pattern  a regex that marks an item as unavailable, for the columns of `available` joined by spaces
# The other keys are those of a config section, which overrides them. `columns` that a file lacks are ignored.
formats:
  - name: Google Analytics 4
    signature_columns: [event_name, event_timestamp, user_pseudo_id, items]
    each: items
    columns:
      session: user_pseudo_id
      order: ecommerce.transaction_id
      category: items.item_category
    missing: {item: [(not set)], category: [(not set)], title: [(not set)], brand: [(not set)]}
  - name: OTTO sessions
    line_pattern: '^\{"session": ?\d+, ?"events": ?\[\{"aid":'
    each: events
    columns: {item: events.aid}
  - name: Shopify orders
    signature_columns: [Name, Created at, Lineitem quantity, Lineitem sku]
    columns: {user: Email, item: Lineitem sku, timestamp: Created at, order: Name, quantity: Lineitem quantity,
              title: Lineitem name, price: Lineitem price}
    behavior: buy
    missing: {item: ['']}  # tips and custom lines
  - name: Shopify products
    signature_columns: [Handle, Title, Variant SKU]
    columns:
      item: Variant SKU
      group: Handle
      category: [Product Category, Type]
      price: Variant Price
      available: [Status, Published, Variant Inventory Tracker, Variant Inventory Policy, Variant Inventory Qty]
    inherited_columns: [Title, Body (HTML), Vendor, Product Category, Type, Status, Published]
    unavailable_pattern: '(?i)draft|archived|false|shopify deny (0|-\d+)$'
    missing: {item: ['']}  # rows that only add an image
    html: true
  - name: Amazon reviews of 2014 or 2018
    line_pattern: '^\{.*"reviewerID":'
    html: true
  - name: Amazon reviews of 2023
    line_pattern: '^\{"rating":.*"parent_asin":'
    html: true
  - name: Amazon metadata of 2014
    line_pattern: '^\{''asin'':'
    html: true
  - name: Amazon metadata of 2018
    line_pattern: '^\{.*"main_cat":'
    html: true
  - name: Amazon metadata of 2023
    line_pattern: '^\{"main_category":.*"average_rating":'
    columns: {description: [description, features], category: [main_category, categories], brand: store}
    html: true
  - name: Taobao UserBehavior
    line_pattern: '^\d+,\d+,\d+,(pv|fav|cart|buy),-?\d+$'
    header: [user, item, category, behavior, timestamp]
  - name: Tianchi mobile recommendation
    line_pattern: '^\d+,\d+,[1-4],\w*,\d+,2014-1[12]-\d\d \d\d$'
    behaviors: {1: view, 2: favorite, 3: cart, 4: buy}
  - name: MovieLens 100K ratings
    line_pattern: '^\d+\t\d+\t[1-5]\t8\d{8}$'
    header: [user, item, rating, timestamp]
  - name: MovieLens 100K films
    line_pattern: '^\d+(\|[^|]*){4}(\|[01]){19}$'
    encoding: latin-1
    delimiter: "|"
    header: [item, title, release, video_release, url, unknown, Action, Adventure, Animation, Children's, Comedy, Crime,
             Documentary, Drama, Fantasy, Film-Noir, Horror, Musical, Mystery, Romance, Sci-Fi, Thriller, War, Western]
    columns:
      category: &genres [Action, Adventure, Animation, Children's, Comedy, Crime, Documentary, Drama, Fantasy,
                         Film-Noir, Horror, Musical, Mystery, Romance, Sci-Fi, Thriller, War, Western]
    flag_columns: *genres
  - name: MovieLens 1M ratings
    line_pattern: '^\d+::\d+::[\d.]+::\d+$'
    delimiter: "::"
    header: [user, item, rating, timestamp]
  - name: MovieLens 1M films
    line_pattern: '^\d+::.* \(\d{4}\)::[^:]+$'
    encoding: latin-1
    delimiter: "::"
    header: [item, title, genres]
