-- Writes the row and returns 1 if it is at the version ARGV[2], which is empty for an absent key.
-- Otherwise it returns the row. ARGV[3] is `layout::plan`, ARGV[4] the row's life or empty to keep
-- its expiry, ARGV[5] the head, and the rest entries.

local KEEP, NONE, HEAD = -1, -2, 5
local life = ARGV[4]
if version ~= ARGV[2] then
  return value and { version, value, expiry, call('TIME'), {} }
elseif life == '' and expiry < 0 then
  return redis.error_reply('ERR the key has no expiry to keep')
end

local new_version, lease, begins, clears, expects_entries, queue =
  struct.unpack('>c8dBBBBc0', ARGV[3])
local kept = clears == 0 and count or 0
count = kept + #ARGV - HEAD
local as_hash = count > 0 or expects_entries == 1
begins = begins == 1 or not began

-- A completion is spared the clock.
local unit, deadline, new_margin = 'PX', life, NO_LEASE
if begins or lease ~= NONE or as_hash or life == '' then
  local time = call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)
  local new_expiry = life == '' and expiry or now + life
  if begins then
    began = now
  end
  if lease >= 0 then
    new_margin = new_expiry - now - lease
  elseif lease == KEEP and margin ~= NO_LEASE then
    new_margin = margin + new_expiry - expiry
  end
  -- Some versions of Redis would give a round number an exponent.
  unit, deadline = 'PXAT', string.format('%.0f', new_expiry)
end
sum = began + new_margin + count + 1
local header = struct.pack(HEADER, 3, new_version, began, new_margin, sum, count)
local new_value = header .. queue .. ARGV[HEAD]

if not as_hash then
  call('SET', key, new_value, unit, deadline)
  return 1
end

-- With no entries to keep, the key may hold anything.
if kept == 0 then
  -- A script is not rolled back, so nothing may fail once the old value has gone.
  for _, command in ipairs({ { 'HGET', key, 0 }, { 'HSET', key, 0, 0 }, { 'PEXPIREAT', key, 0 } }) do
    if not redis.acl_check_cmd(unpack(command)) then
      return redis.error_reply('NOPERM a record with steps needs +hget +hset +pexpireat')
    end
  end
  if value then
    -- This changes nothing, but a full server refuses it. After `DEL` it would refuse no more.
    call('SET', key, '', 'NX')
    call('DEL', key)
  end
end
call('HSET', key, 'head', new_value)
for number = kept + 1, count do
  call('HSET', key, number, ARGV[HEAD + number - kept])
end
call('PEXPIREAT', key, deadline)
return 1
