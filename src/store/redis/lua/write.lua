-- Writes the row and returns 1 if it is at the version ARGV[1], which is empty for an absent key.
-- Otherwise it returns the row. ARGV[2] is `layout::plan`, ARGV[3] the head, and the rest entries.

local KEEP, NONE, FIRST_ENTRY = -1, -2, 4
local new_version, lease, life, begins, clears, expects_entries, queue_at =
  struct.unpack('>c8ddBBB', ARGV[2])

local value, version, expiry, began, margin, count, is_hash = find(expects_entries + clears > 0)
if version ~= ARGV[1] then
  return value and { version, value, expiry, clock(), {} }
elseif life == KEEP and expiry < 0 then
  return redis.error_reply('ERR the key has no expiry to keep')
end

local kept = clears == 0 and count or 0
count = kept + #ARGV - FIRST_ENTRY + 1
local as_hash = count > 0 or expects_entries == 1
begins = begins == 1 or not began

-- A completion is spared the clock.
local now = (begins or lease ~= NONE or as_hash or life == KEEP) and clock()
local new_expiry = life == KEEP and expiry or now and now + life
if begins then
  began = now
end
if lease >= 0 then
  margin = new_expiry - now - lease
elseif lease == KEEP and margin and margin ~= NO_LEASE then
  margin = margin + new_expiry - expiry
else
  margin = NO_LEASE
end
local header = struct.pack(HEADER, 3, new_version, began, margin, began + margin + count + 1, count)
local new_value = header .. ARGV[2]:sub(queue_at) .. ARGV[3]
-- Some versions of Redis would give a round number an exponent.
local until_when = string.format('%.0f', new_expiry or life)

if not as_hash then
  redis.call('SET', key, new_value, now and 'PXAT' or 'PX', until_when)
  return 1
end

if not is_hash or clears == 1 then
  -- A script is not rolled back, so nothing may fail once the old value has gone.
  for _, call in ipairs({ { 'HGET', key, 0 }, { 'HSET', key, 0, 0 }, { 'PEXPIREAT', key, 0 } }) do
    if not redis.acl_check_cmd(unpack(call)) then
      return redis.error_reply('NOPERM a record with steps needs +hget +hset +pexpireat')
    end
  end
  if value then
    -- This changes nothing, but a full server refuses it. After `DEL` it would refuse no more.
    redis.call('SET', key, '', 'NX')
    redis.call('DEL', key)
  end
end
redis.call('HSET', key, 'head', new_value)
for number = kept + 1, count do
  redis.call('HSET', key, number, ARGV[FIRST_ENTRY + number - kept - 1])
end
redis.call('PEXPIREAT', key, until_when)
return 1
